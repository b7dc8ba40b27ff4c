"""The chat and its steers, against a real server and without a browser."""

import io
import zipfile

import pytest

import steerline as sl
from steerline_data import steer
from steerline_data.summaries import judged
from steerline_play.work import steer_form
from steerline_play.work.contrast import JUDGES_THRESHOLD
from steerline_play.work.examples import EXAMPLES
from steerline_play.work.library import DEFAULT_SITE
from steerline_play.work.tab import Tabs
from support.forked import forked_server
from support.playing import failure, finished, open_tab, until
from support.serving import free_port

pytestmark = pytest.mark.anyio
STEER = sl.Steer("a", [1, 2], alpha=3.0, positions="reply")
SAMPLING = {"seed": 0, "max_tokens": 8, "temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1}


def conversation(client, questions, system=None, **options):
    """Returns the replies that a program would get, turn by turn."""
    messages = [{"role": "system", "content": system}] if system else []
    replies = []
    for question in questions:
        messages.append({"role": "user", "content": question})
        replies.append("".join(token.text for token in client.generate(messages, **SAMPLING | options)))
        messages.append({"role": "assistant", "content": replies[-1]})
    return replies


def texts(side):
    return [reply.text for reply in side.replies]


async def talk(tab, *questions):
    for question in questions:
        tab.chat.ask(question)
    await finished(tab.chat.plain.job, tab.chat.steered.job)


@pytest.fixture
async def steered(tab, vectors):
    tab.steering.take([STEER], vectors.only(["a"]))
    return tab


async def test_each_side_has_its_own_history_and_both_have_one_seed(steered, client, vectors):
    chat = steered.chat
    chat.system = "Be brief."
    await talk(steered, "the cat", "the dog")
    assert texts(chat.plain) == conversation(client, chat.questions, "Be brief.")
    assert texts(chat.steered) == conversation(client, chat.questions, "Be brief.", steers=[STEER], vectors=vectors)
    assert texts(chat.plain) != texts(chat.steered)


async def test_a_new_dose_replaces_the_work_under_way_and_leaves_the_plain_side(steered, client, vectors):
    chat = steered.chat
    await talk(steered, "the cat", "the dog")
    plain = list(chat.plain.replies)
    [form] = steered.steering.forms
    form.alpha = 1.0
    steered.refresh()
    assert chat.steered.replies == []  # no text stands under a dose that did not make it
    await until(lambda: chat.steered.replies and chat.steered.replies[0].tokens)
    form.alpha = -2.0
    steered.refresh()
    await finished(chat.steered.job)
    last = sl.Steer("a", [1, 2], alpha=-2.0, positions="reply")
    assert texts(chat.steered) == conversation(client, chat.questions, steers=[last], vectors=vectors)
    assert all(now is before for now, before in zip(chat.plain.replies, plain, strict=True))


async def test_a_stopped_reply_is_made_again_whole_before_the_next_turn(steered, client):
    plain = steered.chat.plain
    steered.chat.ask("the cat")
    await until(lambda: plain.replies and plain.replies[0].tokens)
    plain.job.stop()
    assert (await plain.job.ended()).state == "stopped"
    assert plain.replies[0].finish_reason is None
    steered.refresh()
    assert plain.job.status.state == "stopped"  # nothing has changed
    await talk(steered, "the dog")
    assert texts(plain) == conversation(client, ["the cat", "the dog"])


async def test_a_removed_turn_takes_its_replies_along(steered, client):
    await talk(steered, "the cat", "the dog")
    steered.chat.keep_turns(1)
    await talk(steered, "the park")
    assert texts(steered.chat.plain) == conversation(client, ["the cat", "the park"])


async def test_tokens_have_the_monitors_readings_on_one_scale(steered, client, vectors):
    chat = steered.chat
    chat.shade_by("a")
    await talk(steered, "the cat")
    assert chat.monitored_layer == 2
    readings = []
    for side, steers in ((chat.plain, []), (chat.steered, [STEER])):
        options = {"steers": steers, "vectors": vectors, "monitors": [sl.Monitor("a", 2)], **SAMPLING}
        expected = [token.readings[0] for token in client.generate([{"role": "user", "content": "the cat"}], **options)]
        assert [token.readings[0] for token in side.replies[0].tokens] == pytest.approx(expected, abs=1e-3)
        readings += expected
    assert chat.reading_range() == pytest.approx((min(readings), max(readings)), abs=1e-3)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("layers", "one", "layers 'one' is not understood"),
        ("layers", "9", "nothing at layer 9; its layers are 0-3"),
        ("alpha", None, "the dose is empty"),
        ("positions", "nowhere", "nowhere"),
    ],
)
async def test_a_wrong_steer_says_why_and_shows_no_text(steered, field, value, message):
    await talk(steered, "the cat")
    [form] = steered.steering.forms
    setattr(form, field, value)
    steered.refresh()
    assert message in steered.steering.problem(form)
    assert steered.chat.why_silent(steered.chat.steered) == "A steer needs mending."
    assert steered.chat.steered.replies == []
    assert len(steered.chat.plain.replies) == 1


@pytest.mark.parametrize(
    ("op", "expected"),
    [
        ("project_out", sl.Steer("a", [1, 2], op="project_out", positions="reply")),
        ("clamp", sl.Steer("a", [1, 2], op="clamp", alpha=0.3, scale="relative", positions="reply")),
        ("replace", sl.Steer("a", [1, 2], op="replace", alpha=0.3, scale="relative", positions="reply")),
        ("zero", sl.Steer(layers=[1, 2], op="zero", positions="reply")),
    ],
)
async def test_every_op_runs(steered, client, vectors, op, expected):
    steered.steering.forms[0].choose_op(op)
    await talk(steered, "the cat")
    assert texts(steered.chat.steered) == conversation(client, ["the cat"], steers=[expected], vectors=vectors)


@pytest.mark.parametrize(("field", "value"), [("seed", None), ("seed", 0.5), ("temperature", -1), ("top_p", 2)])
async def test_a_wrong_setting_is_named_and_the_chat_goes_on(steered, field, value):
    right = getattr(steered.chat.sampling, field)
    setattr(steered.chat.sampling, field, value)
    steered.chat.ask("the cat")
    assert field in steered.chat.sampling.problem()
    assert steered.chat.why_silent(steered.chat.plain) == "The sampling needs mending."
    setattr(steered.chat.sampling, field, right)
    steered.refresh()
    await talk(steered)


async def test_a_reply_that_would_not_fit_is_refused_by_the_server(steered):
    steered.chat.sampling.max_tokens = 1e6
    steered.chat.ask("the cat")
    assert "max_tokens" in await failure(steered.chat.plain.job)


async def test_a_band_shares_a_new_dose_and_its_first_op_brings_its_first_dose_back(steered):
    [form] = steered.steering.forms
    form.choose_scale("relative")
    assert form.alpha == 0.15
    form.choose_op("clamp")
    form.choose_op("add")
    assert steered.steering.applied().steers == [STEER]


async def test_another_vector_of_the_same_name_keeps_its_own_rows_and_gate(steered, vectors):
    gated = sl.Steer("a", [1], when={"vector": "a", "above": 0.0})
    steered.steering.take([gated], vectors.only(["b"]).renamed("a"))
    applied = steered.steering.applied()
    assert applied.steers == [sl.Steer("a-2", [1], when={"vector": "a-2", "above": 0.0})]
    assert applied.vectors == [vectors.only(["b"]).renamed("a-2")]
    assert [(form.vector, form.is_on) for form in steered.steering.forms] == [("a-2", True), ("a", False)]


async def test_the_servers_own_vector_steers(tab, client):
    tab.steering.add("held")
    await talk(tab, "the cat")
    expected = sl.Steer("held", [2], alpha=0.3, scale="relative", positions="reply")
    assert texts(tab.chat.steered) == conversation(client, ["the cat"], steers=[expected])


async def test_a_download_is_the_steer(steered, vectors, tmp_path):
    archive = steered.steering.archive(steered.steering.forms[0])
    zipfile.ZipFile(io.BytesIO(archive)).extractall(tmp_path)
    assert list(sl.read_cases(tmp_path / "steer.jsonl")["a"]) == [STEER]
    assert sl.Vectors.load(tmp_path / "vectors.safetensors") == vectors.only(["a"])


async def test_a_download_has_the_gates_vector_too(tab, vectors, tmp_path):
    tab.steering.take([sl.Steer("a", [1], when={"vector": "b", "above": 0.0})], vectors)
    zipfile.ZipFile(io.BytesIO(tab.steering.archive(tab.steering.forms[0]))).extractall(tmp_path)
    assert sl.Vectors.load(tmp_path / "vectors.safetensors") == vectors


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
async def test_an_example_needs_one_click(tab, example):
    tab.try_example(example)
    await finished(tab.intake, tab.chat.plain.job, tab.chat.steered.job)
    assert tab.chat.questions == (example.question,)
    assert texts(tab.chat.plain) != texts(tab.chat.steered)


async def test_a_base_model_continues_each_text_by_itself(base_server, tmp_path):
    async with open_tab(base_server.address, tmp_path) as tab:
        assert "no chat template" in tab.model.lacks.chat
        tab.try_example(EXAMPLES[0])
        await finished(tab.intake)
        await talk(tab, "the dog")
    with sl.connect(base_server.address) as client:
        expected = [client.generate(text, **SAMPLING) for text in (EXAMPLES[0].opening, "the dog")]
        assert texts(tab.chat.plain) == ["".join(token.text for token in tokens) for tokens in expected]


async def test_a_server_that_goes_is_reported_and_another_model_in_its_place_is_refused(
    tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setattr("steerline_play.work.model._RETRY_SECONDS", 1.5)
    port = ["--port", free_port()]
    first = forked_server(tiny_model(), *port)
    async with open_tab(first.__enter__().address, tmp_path) as tab:
        job = tab.chat.plain.job
        first.__exit__(None, None, None)
        tab.chat.ask("the cat")
        assert "went away" in await failure(job)
        with forked_server(tiny_model("gpt2"), *port):
            job.start_again()
            assert "the server has changed" in await failure(job)
        with forked_server(tiny_model(), *port):
            job.start_again()
            await finished(job)


async def test_a_tab_comes_back_until_too_many_others_have_closed(tab):
    tabs = Tabs(tab.model, tab.folder)
    first = tabs.load("first", open_ids=set())
    second = tabs.load("second", open_ids={"first"})
    first.chat.ask("the cat")
    assert tabs.load("first", open_ids=set()) is first is not second
    for number in range(Tabs.MOST_CLOSED + 1):
        tabs.load(str(number), open_ids={"second"})
    assert tabs.load("second", open_ids=set()) is second
    assert tabs.load("first", open_ids=set()) is not first
    assert first.chat.plain.job.status.state == "stopped"


def test_what_the_page_repeats_of_the_manual_is_as_the_sdk_has_it():
    assert (steer_form.OPS, steer_form.SCALES) == (steer.OPS, steer.SCALES)
    assert sl.Steer("a", [0]).site == DEFAULT_SITE
    assert JUDGES_THRESHOLD == judged.THRESHOLD
