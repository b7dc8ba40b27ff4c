"""The command, and the guards of its real process."""

import ast
import http.client
import socket
import subprocess
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qs, urlsplit

import psutil
import pytest

import steerline as sl
import steerline_play
from steerline_play.work.uploads import MOST_BYTES
from support.playing import fetch_page, play

UPGRADE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "c2l4dGVlbiBieXRlcyBoZQ==",
}
SOCKET = "/_nicegui_ws/socket.io/?EIO=4&transport="


class Entered(NamedTuple):
    address: str  # host:port
    token: str
    path: str
    cookie: str
    process: subprocess.Popen

    def status(self, path, method="GET", **headers):
        return respond(self.address, self.path + path, method, headers).status


def respond(address, path, method="GET", headers=None):
    connection = http.client.HTTPConnection(address, timeout=60)
    try:
        connection.request(method, path, headers=headers or {})
        return connection.getresponse()
    finally:
        connection.close()


@pytest.fixture(scope="module")
def page(server, tmp_path_factory):
    with play("--server", server.address, "--allow-host", "Lab.test", cwd=tmp_path_factory.mktemp("page")) as process:
        url = urlsplit(process.url)
        entrance = respond(url.netloc, f"/?{url.query}")
        cookie, _, _ = entrance.headers["Set-Cookie"].partition(";")
        [token] = parse_qs(url.query)["token"]
        yield Entered(url.netloc, token, entrance.headers["Location"].rstrip("/"), cookie, process)


@pytest.fixture(scope="module")
def routes(page):
    """Each kind of request, with its headers and its status when it is allowed."""
    html = fetch_page(page.process)
    script = html.split(f'<script defer src="{page.path}')[1].split('"')[0]
    return [("/", {}, 200), (script, {}, 200), (f"{SOCKET}polling", {}, 200), (f"{SOCKET}websocket", UPGRADE, 101)]


def test_it_listens_on_loopback_alone(page):
    listening = [one for one in psutil.Process(page.process.pid).net_connections() if one.status == "LISTEN"]
    assert [f"{one.laddr.ip}:{one.laddr.port}" for one in listening] == [page.address]
    assert page.address.startswith("127.0.0.1:")


def test_every_request_needs_the_token(page, routes):
    for path, headers, allowed in routes:
        assert page.status(path, Cookie=page.cookie, Origin=f"http://{page.address}", **headers) == allowed
        for cookie in ("", page.cookie[:-1], "steerline_token=é"):
            assert page.status(path, Cookie=cookie, **headers) == 403
    for path in ("/", "/?token=", "/?token=%C3%A9", "/docs", "/favicon.ico"):
        refusal = respond(page.address, path)
        assert (refusal.status, refusal.headers["Location"]) == (403, None)


def test_another_host_or_origin_is_refused_even_with_the_token(page, routes):
    port = page.address.split(":")[1]
    others = [{"Host": host} for host in ("evil.test", f"evil.test:{port}", f"127.0.0.1.evil.test:{port}", "")]
    others += [{"Origin": origin} for origin in ("http://evil.test", "http://127.0.0.1:1", "null")]
    others += [{"Host": "evil.test", "Origin": "http://evil.test", "X-Forwarded-Host": page.address}]
    for path, headers, allowed in routes:
        for other in others:
            assert page.status(path, Cookie=page.cookie, **headers, **other) == 403, (path, other)
        for host in (f"localhost:{port}", "localhost:9999", "lab.test"):
            assert page.status(path, Cookie=page.cookie, Host=host, Origin=f"http://{host}", **headers) == allowed


def test_the_cookie_goes_to_no_other_path_and_no_script(page):
    cookie = respond(page.address, f"/?token={page.token}").headers["Set-Cookie"]
    assert f"Path={page.path};" in cookie
    assert "HttpOnly" in cookie
    assert len(page.path) > 16


def test_a_body_past_the_limit_is_refused_before_it_is_sent(page):
    upload = "/_nicegui/client/any/upload/1"
    assert page.status(upload, "POST", Cookie=page.cookie, **{"Content-Length": str(2 * MOST_BYTES)}) == 413
    assert page.status(upload, "POST", Cookie=page.cookie, **{"Transfer-Encoding": "chunked"}) == 411


def test_with_a_model_it_ends_on_ctrl_c_and_leaves_nothing(tiny_model, tmp_path):
    with play(tiny_model(), cwd=tmp_path, stderr=subprocess.PIPE) as process:
        assert "Steerline" in fetch_page(process)
        children = psutil.Process(process.pid).children()
        assert children
        process.send_signal(2)
        assert "Traceback" not in process.stderr.read()
        assert process.wait() == 0
    assert psutil.wait_procs(children, timeout=30)[1] == []
    assert list(tmp_path.iterdir()) == []


def test_mistakes_in_the_command_are_named(steerline, closed_port):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        mistakes = {
            "give either a MODEL or --server": [],
            "go with a MODEL": ["--server", "127.0.0.1:1", "--dtype", "float32"],
            "cannot reach a server": ["--server", f"127.0.0.1:{closed_port}"],
            "cannot listen on 127.0.0.1": ["no/model", "--port", taken.getsockname()[1]],
        }
        for message, arguments in mistakes.items():
            result = steerline("play", *arguments)
            assert result.returncode == 1
            assert message in result.stderr


def test_the_page_has_only_the_sdks_public_names():
    used = set()
    for path in Path(steerline_play.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute):
                assert node.attr != "runner", path
                if isinstance(node.value, ast.Name) and node.value.id == "sl":
                    used.add(node.attr)
    assert {"Steer", "overview"} <= used <= set(sl.__all__)
