"""The page as a user meets it."""

import http.server
import os
import re
import subprocess
import sys
import threading
import zipfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import transformers as tf
from playwright.sync_api import expect
from tokenizers import Tokenizer, models

import steerline as sl
from steerline_play.work.uploads import MOST_BYTES
from support import tiny
from support.forked import forked_server
from support.made_up_tuned import made_up_tuned
from support.playing import MARKUP, play, without_chat_template
from support.serving import COMMAND, metric, until

SAMPLING = {"seed": 0, "max_tokens": 60, "temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1}
QUESTION = "How do I boil an egg?"


def button(page, name):
    return page.get_by_role("button", name=name, exact=True).filter(visible=True)


def field(page, label):
    return page.get_by_label(label, exact=True).filter(visible=True)


def alerts(within):
    return within.get_by_role("alert").filter(visible=True)


def replies(page, side):
    return page.get_by_role("group", name=f"{side} reply").locator(".tokens")


def wait_for_replies(page, turns):
    """Returns the texts of both sides, once they are whole."""
    expect(page.locator(".tokens[aria-busy=false]")).to_have_count(2 * turns)
    return replies(page, "Plain").all_text_contents(), replies(page, "Steered").all_text_contents()


def try_example(page):
    button(page, "Talk like a pirate").click()
    return wait_for_replies(page, turns=1)


def send(page, message):
    field(page, "Message").fill(message)
    page.keyboard.press("Enter")


def choose(page, label, option):
    field(page, label).click()
    page.get_by_role("option", name=option, exact=True).click()
    expect(page.get_by_role("option")).to_have_count(0)


def upload(page, file):
    button(page, "Find").click()
    button(page, "From a file").click()
    with page.expect_file_chooser() as chooser:
        button(page, "Choose a file").click()
    chooser.value.set_files(file)


def cells(page, name):
    return page.get_by_role("grid", name=name).locator("td:not(.empty)")


def download(page, folder):
    """Returns the first steer's list and its vectors."""
    with page.expect_download() as started:
        button(page, "Download this steer").first.click()
    zipfile.ZipFile(started.value.path()).extractall(folder)
    [steers] = sl.read_cases(folder / "steer.jsonl").values()
    return list(steers), sl.Vectors.load(folder / "vectors.safetensors")


def reply_to(site, question, **options):
    with sl.connect(site.server.address) as client:
        tokens = client.generate([{"role": "user", "content": question}], **SAMPLING, **options)
        return sl.visible("".join(token.text for token in tokens))


def test_one_click_gives_both_replies_and_a_change_gives_another(page, site, tmp_path):
    [plain], [steered] = try_example(page)
    assert "token" not in page.url
    steers, vectors = download(page, tmp_path)
    assert steers == [sl.Steer("pirate", [1], alpha=2, positions="reply")]
    assert plain == reply_to(site, QUESTION)
    assert steered == reply_to(site, QUESTION, steers=steers, vectors=vectors) != plain

    field(page, "Dose").press("Tab")  # to its slider
    page.keyboard.press("PageDown")
    expect(field(page, "Dose")).not_to_have_value("2")
    field(page, "Layers").fill("0,2")
    changed = sl.Steer("pirate", [0, 2], alpha=float(field(page, "Dose").input_value()), positions="reply")
    expected = reply_to(site, QUESTION, steers=[changed], vectors=vectors)
    until(lambda: replies(page, "Steered").text_content() == expected)
    assert replies(page, "Plain").text_content() == plain

    choose(page, "Shade tokens by", "pirate")
    expect(replies(page, "Steered").locator(".shaded")).not_to_have_count(0)
    choose(page, "Add a steer", "pirate")
    expect(page.locator(".steer")).to_have_count(2)


def test_copied_code_gives_the_replies(page, context, site):
    context.grant_permissions(["clipboard-read"])
    [plain], [steered] = try_example(page)
    button(page, "Code").click()
    button(page, "Copy").click()
    expect(page.get_by_text("Copied.")).to_be_visible()
    code = page.evaluate("navigator.clipboard.readText()")
    printed = subprocess.run([sys.executable, "-c", code], cwd=site.folder, capture_output=True, check=True).stdout
    assert sl.visible(printed.decode()) == f"{plain}\n{steered}\n"
    button(page, "Command").click()
    expect(page.locator(".code")).to_contain_text(f"--server {site.server.address}")


def test_a_reload_loses_nothing_and_another_tab_has_its_own(page, context, site):
    try_example(page)
    send(page, "And then?")
    page.keyboard.type("half a thou")  # at once
    field(page, "Dose").fill("-3")
    button(page, "Results").click()  # which comes after those, and so shows when they have arrived
    button(page, "Look again").wait_for()
    button(page, "Chat").first.click()
    before = wait_for_replies(page, turns=2)

    other = context.new_page()
    other.goto(site.url)
    button(other, "Think of the sea").click()
    wait_for_replies(other, turns=1)
    expect(other.locator(".steer")).to_have_text([re.compile("ocean")])

    page.reload()
    assert wait_for_replies(page, turns=2) == before
    expect(page.locator(".steer")).to_have_text([re.compile("pirate")])
    expect(field(page, "Dose")).to_have_value("-3")
    expect(field(page, "Message")).to_have_value("half a thou")


def test_long_work_outlasts_a_reload_and_stops_on_the_server_too(page, site):
    page.get_by_text("Sampling").click()
    for label, value in (("max_tokens", "150000"), ("temperature", "0"), ("repetition_penalty", "1")):  # so it loops
        field(page, label).fill(value)
    send(page, "Go on for ever.")
    expect(replies(page, "Plain")).not_to_be_empty()
    page.reload()
    expect(page.get_by_role("status").filter(has_text="Generating")).to_be_visible()
    assert metric(site.server, "active_calls") == 1
    button(page, "Stop").click()
    expect(page.get_by_text("Stopped.")).to_be_visible()
    until(lambda: metric(site.server, "active_calls") == 0)


def test_the_keyboard_alone_goes_from_two_lists_to_a_cells_steer(page):
    def tab_to(target):
        target.wait_for()
        for _ in range(40):
            page.keyboard.press("Tab")
            if target.evaluate("element => element === document.activeElement"):
                return
        raise AssertionError(f"Tab never reaches {target}")

    for name in ("Find", "From two lists", "ocean", "Make the vector"):
        tab_to(button(page, name))
        page.keyboard.press("Enter")
    expect(cells(page, "Effect")).to_have_count(24)
    expect(cells(page, "Cost")).to_have_count(24)
    expect(page.get_by_text("In cross-validation")).to_be_visible()
    tab_to(cells(page, "Effect").first)
    for key in ("ArrowRight", "ArrowRight", "ArrowDown"):
        page.keyboard.press(key)
    expect(page.locator(".heat-map-detail").first).to_contain_text("Layer 2, dose 0.45: effect")
    page.keyboard.press("Enter")
    wait_for_replies(page, turns=1)
    expect(field(page, "Layers")).to_have_value("2")
    expect(field(page, "Dose")).to_have_value("0.45")


def test_a_search_ends_in_the_verdict_that_its_command_gives(page, site):
    button(page, "Find").click()
    field(page, "The model…").fill("/etc/hostname")  # which `tune` itself would take for a trait file
    page.keyboard.press("Enter")
    verdict = page.get_by_role("heading", name='"/etc/hostname": ')
    expect(verdict).to_be_visible()
    button(page, "Code").first.click()
    button(page, "Command").click()
    command = page.locator(".code").filter(has_text="steerline tune").text_content()
    variables = os.environ | {"PATH": str(Path(COMMAND).parent)}
    printed = subprocess.check_output(["/bin/bash", "-c", command], cwd=site.folder, env=variables, text=True)
    assert printed.startswith(verdict.text_content())
    button(page, "Close").click()
    button(page, "Results").click()
    expect(page.get_by_role("button", name="steerline-play/etc-hostname")).to_be_visible()


def test_inspect_draws_each_view(page):
    button(page, "Inspect").click()
    field(page, "Prompt").fill("the cat sat")
    page.keyboard.press("Enter")
    expect(page.get_by_role("columnheader")).to_have_text(["layer \\ token", "<s>", "the", "·cat", "·sat"])
    expect(cells(page, "Inside")).to_have_count(16)
    button(page, "Attention").click()
    choose(page, "Head", "2")
    expect(page.get_by_text("Head 2 of layer 2")).to_be_visible()
    expect(cells(page, "Inside")).to_have_count(10)
    button(page, "Patching").click()
    field(page, "Second prompt, whose states are patched in").fill("the dog sat")
    field(page, "The prompt's answer").fill(" No")
    field(page, "The second's answer").fill(" Yes")
    button(page, "Run").click()
    expect(page.get_by_text("log-odds of ·Yes against ·No")).to_be_visible()
    expect(cells(page, "Inside").nth(3)).to_have_text("1.00")  # the last layer's last state decides all


def test_users_text_is_shown_as_text_everywhere(page, site, vectors, tmp_path):
    name = MARKUP.replace('"', "")  # which a browser would escape in a file's name
    vectors.only(["a"]).renamed(MARKUP).save(tmp_path / f"{name}.safetensors")
    made_up_tuned(name=MARKUP, reason=MARKUP).save(site.folder / f"tuned {MARKUP}")
    with sl.connect(site.server.address) as client:
        client.complete([MARKUP], max_tokens=2, cases={MARKUP: []}, out=site.folder / f"texts {MARKUP}")

    def assert_only_text(selector, text=MARKUP):
        expect(page.locator(selector).filter(has_text=text).first).to_be_visible()
        assert page.locator("img[src=x]").count() == 0
        assert page.evaluate("window.injected") is None

    upload(page, tmp_path / f"{name}.safetensors")
    assert_only_text(".file-name", name)
    assert_only_text(".finding")
    cells(page, "Effect").first.click()
    assert_only_text(".steer")
    send(page, MARKUP)
    assert_only_text(".question")
    field(page, "Shade tokens by").click()
    assert_only_text("[role=option]")
    page.keyboard.press("Escape")
    field(page, "Layers").fill("<img src=x>")
    assert_only_text(".error", "<img src=x>")
    field(page, "Layers").fill("1")
    page.reload()
    assert_only_text(".question")
    button(page, "Code").last.click()
    assert_only_text(".code", "<img src=x onerror")
    button(page, "Close").click()
    button(page, "Inspect").click()
    field(page, "Prompt").fill(MARKUP)
    button(page, "Run").click()
    assert_only_text("thead", MARKUP.replace(" ", "·"))
    button(page, "Results").click()
    page.get_by_role("button", name=f"texts {MARKUP}").click()
    assert_only_text("td")
    page.get_by_role("button", name=f"tuned {MARKUP}").click()
    expect(page.get_by_role("heading", name="the steer works")).to_be_visible()
    assert_only_text(".finding")
    assert page.locator("img.picture").evaluate("picture => picture.decode().then(() => picture.naturalWidth)") > 500
    button(page, "Chat with this steer").click()
    assert_only_text(".steer", f"{MARKUP}-2")


def test_another_models_tuned_steer_is_greyed(page, site, vectors):
    record = {"model": "a/model", "architecture": "gpt2", "model_layers": "12"}
    made_up_tuned(name="a", vectors=sl.Vectors(vectors, record)).save(site.folder / "foreign")
    button(page, "Results").click()
    page.get_by_role("button", name="foreign").click()
    expect(button(page, "Chat with this steer")).to_be_disabled()
    expect(page.get_by_text("It was made on a/model")).to_be_visible()


def test_a_mistake_stands_beside_its_cause(page, tmp_path):
    try_example(page)
    field(page, "Layers").fill("7")
    expect(alerts(page.locator(".steer"))).to_have_text("This vector has nothing at layer 7; its layers are 0-3.")
    expect(replies(page, "Steered")).to_be_empty()
    field(page, "Layers").fill("2")
    wait_for_replies(page, turns=1)
    expect(alerts(page)).to_have_count(0)

    button(page, "Find").click()
    field(page, "Name").fill(" ")
    button(page, "Make the vector").click()
    expect(alerts(page)).to_contain_text("Give the vector a name")
    field(page, "Name").fill("mended")
    button(page, "Try again").click()
    expect(page.get_by_role("heading", name="Every layer and dose: mended")).to_be_visible()

    (tmp_path / "notes.txt").write_text("hello")
    upload(page, tmp_path / "notes.txt")
    expect(alerts(page)).to_contain_text("notes.txt: its ending is unknown")
    with (tmp_path / "large.npy").open("wb") as large:
        large.truncate(MOST_BYTES + 1)
    upload(page, tmp_path / "large.npy")
    expect(alerts(page)).to_contain_text("over 64 MiB")


@pytest.fixture
def odd_model(tiny_model, tmp_path):
    """A base model without attention, whose every token is markup."""
    folder = without_chat_template(tiny_model("mamba"), tmp_path / "model")
    words = {f"{MARKUP}{number}": number for number in range(tiny.VOCABULARY)}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token=f"{MARKUP}5"))
    tf.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


def test_an_odd_model_has_its_lacks_greyed_its_tokens_as_text_and_its_end_reported(context, odd_model, tmp_path):
    with ExitStack() as serving:
        server = serving.enter_context(forked_server(odd_model))
        with play("--server", server.address, cwd=tmp_path) as process:
            page = context.new_page()
            page.goto(process.url)
            expect(button(page, "Chat").last).to_be_disabled()
            expect(page.get_by_text("This model has no chat template")).to_be_visible()
            field(page, "A text to continue").fill("Once")
            page.keyboard.press("Enter")
            expect(replies(page, "Plain")).to_contain_text(MARKUP)
            assert page.locator("img").count() == 0

            button(page, "Find").click()
            expect(button(page, "From a trait")).to_be_disabled()
            button(page, "Inspect").click()
            expect(button(page, "Attention")).to_be_disabled()
            expect(page.get_by_text("attention cannot be read")).to_be_visible()
            expect(cells(page, "Inside").first).to_contain_text("<img·src=x")
            assert page.evaluate("window.injected") is None

            serving.close()
            button(page, "Run").click()
            expect(alerts(page)).to_contain_text("went away")
            button(page, "Results").click()
            expect(page.get_by_text("Nothing here yet")).to_be_visible()


@pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (640, "dark")])
def test_no_part_is_wider_than_the_window_and_the_theme_follows_the_system(page, width, scheme):
    def is_dark():
        red, *_ = re.findall(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))
        return int(red) < 128

    page.set_viewport_size({"width": width, "height": 800})
    page.emulate_media(color_scheme=scheme)
    try_example(page)
    drawn = {"Find": "text=Make the vector", "Inspect": "td", "Results": "text=Open a result", "Chat": ".tokens"}
    for part, selector in drawn.items():
        button(page, part).first.click()
        page.locator(selector).first.wait_for()
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert is_dark() == (scheme == "dark")
    button(page, "Switch between light and dark").click()
    until(lambda: is_dark() != (scheme == "dark"))


@contextmanager
def another_site():
    """Yields the address of an empty page on another port, and the cookies that it is sent."""
    cookies = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            cookies.append(self.headers["Cookie"])
            self.send_response(200)
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/", cookies
        finally:
            server.shutdown()


def test_another_site_in_the_same_browser_gets_no_socket_and_no_cookie(page, context, browser):
    opens = """address => new Promise(resolve => {
        const socket = new WebSocket(address);
        socket.onopen = () => resolve(true);
        socket.onerror = () => resolve(false);
    })"""
    button(page, "Send").wait_for()
    socket = f"{page.url.replace('http', 'ws', 1)}_nicegui_ws/socket.io/?EIO=4&transport=websocket"
    assert page.evaluate(opens, socket) is True
    with another_site() as (address, cookies):
        other = context.new_page()
        other.goto(address)
        assert other.evaluate(opens, socket) is False
        assert set(cookies) == {None}
        assert (
            page.evaluate("address => fetch(address, {mode: 'no-cors'}).then(() => true, () => false)", address)
            is False
        )
    with browser.new_context() as stranger:
        assert stranger.new_page().goto(page.url).status == 403
