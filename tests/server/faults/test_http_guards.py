"""The HTTP port against callers who go away, stall, or are a web page."""

import asyncio
import json
import socket
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
from starlette.requests import ClientDisconnect

from steerline_server.limits import Busy
from steerline_server.transport.http.connection import ClientConnection
from steerline_server.transport.http.exchange import Exchange, _while_connected
from steerline_server.transport.http.reply_memory import ReplyMemory, token_bytes
from support.serving import metric, serve, until

JSON = {"Content-Type": "application/json"}
SHORT = {"prompt": "a", "max_tokens": 2}
LONG = {"prompt": "a", "max_tokens": 1000, "ignore_eos": True, "n": 8, "logprobs": 20}


@pytest.fixture(scope="module")
def open_server(tiny_model):
    with serve(tiny_model(), "--http-port", 0, "--metrics-port", 0, "--limit", "streams=8") as server:
        yield server


def send(server, body=SHORT, headers=JSON, method="POST", path="/v1/completions"):
    """Sends a request, and returns its connection, whose reply has not been read."""
    connection = HTTPConnection(urlsplit(server.url).netloc, timeout=60)
    connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers)
    return connection


def stall(server, body):
    """Returns a reply that has begun, on a connection that takes little of it until it is read."""
    address = urlsplit(server.url)
    connection = HTTPConnection(address.netloc)
    connection.sock = socket.socket()
    connection.sock.settimeout(60)
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.sock.connect((address.hostname, address.port))
    connection.request("POST", "/v1/completions", json.dumps(body), JSON)
    reply = connection.getresponse()
    connection.sock.close()  # it stays open until the reply is closed too
    return reply


async def never(*_):
    await asyncio.Event().wait()


def one_reply(memory, size, growing=True):
    return memory.one_reply(size, ClientConnection(never), growing)


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        ({}, 200),
        ({"headers": JSON | {"Host": "localhost:1", "Origin": "https://page.example"}}, 200),
        ({"headers": JSON | {"Host": "rebound.example"}}, 403),
        ({"headers": JSON | {"Host": "localhost.example"}, "method": "GET", "path": "/v1/models", "body": None}, 403),
        ({"headers": {"Content-Type": "text/plain"}}, 415),
        ({"headers": {"Origin": "https://page.example"}, "method": "OPTIONS", "body": None}, 405),
        ({"headers": JSON | {"Content-Length": str(10**10)}, "body": None}, 413),  # and none of it is ever sent
        ({"body": "{"}, 400),
        ({"body": "[" * 100_000}, 400),
        ({"body": '{"prompt": "\\ud800"}'}, 400),
        ({"path": "/v1/embeddings"}, 404),
    ],
    ids=lambda value: f"{value!s:.60}",
)
def test_a_web_page_or_a_bad_body_gets_an_error_and_no_cors(open_server, request_, status):
    reply = send(open_server, **request_).getresponse()
    assert (reply.status, reply.getheader("Access-Control-Allow-Origin")) == (status, None)
    assert ("error" in json.load(reply)) == (status != 200)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_goes_away_ends_its_work(open_server, stream):
    before = metric(open_server, "tokens_computed_total")
    cancelled = metric(open_server, "requests_total", outcome="CANCELLED")
    connection = send(open_server, LONG | {"stream": stream})
    until(lambda: metric(open_server, "tokens_computed_total") > before)
    connection.close()
    until(lambda: metric(open_server, "requests_total", outcome="CANCELLED") == cancelled + 1)
    assert send(open_server).getresponse().status == 200
    assert metric(open_server, "tokens_computed_total") - before < 4000
    assert metric(open_server, "active_calls") == 0


def test_the_names_of_unknown_models_make_no_series_in_the_metrics(open_server):
    for name in ("a", "b/c"):
        assert send(open_server, None, method="GET", path=f"/v1/models/{name}").getresponse().status == 404
    until(lambda: metric(open_server, "requests_total", method="/v1/models/{model:path}") == 2)


def test_a_request_that_finds_the_memory_full_may_try_again():
    memory = ReplyMemory(100)
    with one_reply(memory, 60), pytest.raises(Busy), one_reply(memory, 60):
        pass
    with one_reply(memory, 100), one_reply(memory, 0):  # a stream holds nothing
        pass


@pytest.mark.parametrize("stalled_size", [5, 100])
def test_replies_that_outgrow_the_memory_together_all_end_within_twice_its_size(stalled_size):
    memory = ReplyMemory(100)
    held = {}
    totals = []

    async def reply(number):
        with one_reply(memory, 0) as share:
            for _ in range(10):
                await memory.grow(share, 10)
                held[number] = share.size
                totals.append(sum(held.values()))
                await asyncio.sleep(0)
            del held[number]

    async def beside_a_stalled_one():
        with one_reply(memory, stalled_size, growing=False):
            await asyncio.wait_for(asyncio.gather(*map(reply, range(8))), 60)

    asyncio.run(beside_a_stalled_one())
    assert len(totals) == 80
    assert stalled_size + max(totals) <= 200


async def unread_request(memory, size):
    """Returns the task of a request whose reply, of this size, waits for a client that never reads."""
    sending = asyncio.Event()

    async def send(message):
        sending.set()
        await never()

    async def answer(exchange):
        with memory.one_reply(0, exchange.connection, growing=True) as share:
            await memory.grow(share, size)
            memory.stop_growing(share)
            await exchange.reply({})

    exchange = Exchange(backend=None, usage=None, body=b"", path_params={}, connection=ClientConnection(send))
    request = asyncio.create_task(_while_connected(answer, exchange, receive=never))
    await sending.wait()
    return request


def test_an_overdue_reply_is_cut_off_only_for_a_request_that_needs_its_room():
    memory = ReplyMemory(100, patience_seconds=0)

    async def requests():
        small = await unread_request(memory, 30)
        large = await unread_request(memory, 90)
        with one_reply(memory, 60), pytest.raises(ClientDisconnect):  # which would have been refused
            await large
        large = await unread_request(memory, 90)
        assert not small.done()
        await unread_request(memory, 90)  # which would have passed twice the budget
        for request in (small, large):
            with pytest.raises(ClientDisconnect):
                await request

    asyncio.run(asyncio.wait_for(requests(), 60))


def test_an_unread_reply_keeps_its_room_until_it_is_overdue():
    async def requests():
        patient = ReplyMemory(100, patience_seconds=1000)
        kept = await unread_request(patient, 90)
        with pytest.raises(Busy), one_reply(patient, 60):
            pass

        brief = ReplyMemory(100, patience_seconds=0.1)
        unread = [await unread_request(brief, 90) for _ in range(3)]  # the third waits, and nothing else wakes it
        unread[1].cancel()
        first, _ = await asyncio.gather(*unread[:2], return_exceptions=True)
        assert isinstance(first, ClientDisconnect)
        assert not kept.done()

    asyncio.run(asyncio.wait_for(requests(), 60))


ECHO = {"prompt": [5] * 900, "n": 200, "echo": True, "logprobs": 1, "max_tokens": 0}


@pytest.fixture(scope="module")
def server_that_one_echo_fills(tiny_model):
    limit = f"--limit=result_bytes={ECHO['n'] * len(ECHO['prompt']) * token_bytes(ECHO['logprobs'])}"
    with serve(tiny_model(), "--http-port", 0, "--metrics-port", 0, limit) as server:
        yield server


@pytest.mark.parametrize("stream", [False, True])
def test_an_unread_echo_holds_up_nobody_and_is_cancelled_when_its_client_goes(server_that_one_echo_fills, stream):
    server = server_that_one_echo_fills
    cancelled = metric(server, "requests_total", outcome="CANCELLED")
    with closing(stall(server, ECHO | {"stream": stream})) as unread:
        assert unread.status == 200
        assert send(server, SHORT | {"max_tokens": 8, "ignore_eos": True}).getresponse().status == 200
        if stream:  # it holds one prompt, and not one for each choice
            assert send(server, SHORT | {"echo": True}).getresponse().status == 200
    until(lambda: metric(server, "active_calls") == 0)
    assert metric(server, "requests_total", outcome="CANCELLED") == cancelled + 1


def test_a_stalled_stream_pauses_and_a_drain_lets_it_finish(tiny_model):
    limits = ["--limit", "streams=8", "--limit", "result_bytes=4000000", "--grace-seconds", 200]
    with serve(tiny_model(), "--http-port", 0, "--metrics-port", 0, *limits) as server:
        refused = send(server, LONG).getresponse()
        assert refused.status == 400
        assert "or stream it" in json.load(refused)["error"]["message"]

        stalled = stall(server, LONG | {"stream": True, "return_tokens_as_token_ids": True})
        work = [0]

        def paused():
            """Returns whether the stalled stream takes no step during another request's whole generation."""
            assert send(server, SHORT | {"max_tokens": 8, "ignore_eos": True}).getresponse().status == 200
            work.append(metric(server, "tokens_computed_total"))
            return work[-1] - work[-2] < 12

        until(paused)
        assert work[-1] - 8 * len(work) < 7000
        server.terminate()
        until(lambda: send(server, None, {}, "GET", "/health").getresponse().status == 503)
        assert send(server).getresponse().status == 503
        events = stalled.read().decode().split("\n\n")
        assert events[-2:] == ["data: [DONE]", ""]
        assert len(events[:-2]) == LONG["n"] * LONG["max_tokens"]
        assert server.wait(60) == 0
