"""The overload and shutdown contract of docs/serving.md, and HTTP's own limits, on raw sockets."""

import contextlib
import json
import resource
import select
import signal
import time

import openai
import pytest
from server_support import COMPLETIONS, eventually, request_bytes

MIB = 1 << 20
MANY_STEPS = 10**6
SHORT = {"prompt": "abc", "max_tokens": 8}
ENDLESS = {"prompt": "abc", "max_tokens": 8000}
# About 10 MB, which is more than the kernel buffers.
BULKY = {"prompt": "abc", "max_tokens": 250, "n": 64, "logprobs": 20, "stream": True}


@pytest.fixture
def short_text(server):
    return server.post(COMPLETIONS, SHORT).json()["choices"][0]["text"]


def open_request(server, request, **options):
    count = server.metrics()["sequences_open"]
    connection = server.connect(**options).post(COMPLETIONS, request)
    server.wait_for(sequences_open=count + request.get("n", 1))
    return connection


def test_a_full_queue_answers_429_until_there_is_room(faulty, short_text):
    server = faulty(max_batch=2, max_queue=2)
    accepted = [open_request(server, SHORT), open_request(server, SHORT | {"n": 3})]
    refused = server.post(COMPLETIONS, SHORT)
    assert (refused.error(429)["code"], refused.headers["Retry-After"]) == ("rate_limit_exceeded", "1")
    with pytest.raises(openai.RateLimitError):
        server.client().completions.create(model="tiny", **SHORT, stream=True)
    assert server.get("/v1/models").status == 200

    server.tell(MANY_STEPS)
    assert [choice["text"] for one in accepted for choice in one.response().json()["choices"]] == [short_text] * 4
    server.wait_until_idle()
    assert len(server.post(COMPLETIONS, SHORT | {"n": 9}).json()["choices"]) == 9


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", ["prefilling", "decoding"])
def test_a_closed_connection_cancels_its_request_within_two_steps(faulty, phase, stream):
    server = faulty()
    prompt = "a" * 500 if phase == "prefilling" else "a"
    connection = open_request(server, ENDLESS | {"prompt": prompt, "stream": stream})
    server.tell(3).wait_for(sequences_running=1, generated_tokens_total=0 if phase == "prefilling" else 3)
    assert server.metrics()["kv_cache_usage_ratio"] > 0
    connection.close()
    server.wait_for(sequences_open=0)
    server.tell(2).wait_until_idle()


@pytest.mark.parametrize("stream", [False, True])
def test_a_queued_request_whose_client_left_never_runs(faulty, stream):
    server = faulty(max_batch=1)
    running = open_request(server, SHORT)
    server.tell(1).wait_for(sequences_running=1)
    queued = open_request(server, ENDLESS | {"stream": stream})
    server.wait_for(sequences_waiting=1)
    queued.close()
    server.wait_for(sequences_open=1)
    server.tell(2).wait_for(sequences_waiting=0)
    server.tell(MANY_STEPS)
    assert running.response().status == 200
    server.wait_until_idle()
    assert server.metrics()["generated_tokens_total"] == SHORT["max_tokens"]


def test_a_long_prompt_does_not_stall_a_running_stream(faulty):
    server = faulty()
    stream = open_request(server, SHORT | {"stream": True})
    server.tell(1).wait_for(generated_tokens_total=1)
    with open_request(server, {"prompt": "a" * 2000, "max_tokens": 1}) as long:
        server.wait_for(sequences_waiting=1)
        server.tell(7)
        assert len(stream.response().streamed_text()) == 8
        assert server.metrics()["sequences_running"] == 1
        server.tell(MANY_STEPS)
        assert long.response().json()["usage"]["prompt_tokens"] == 2000


def test_a_slow_reader_holds_up_no_one_and_loses_nothing(serve, short_text):
    server = serve()
    slow = server.connect(receive_buffer_bytes=4096).post(COMPLETIONS, BULKY)
    server.wait_for(generated_tokens_total=64 * 250, sequences_open=64)
    assert server.post(COMPLETIONS, SHORT).json()["choices"][0]["text"] == short_text
    choices = [choice for event in slow.response().events() for choice in event["choices"]]
    assert sum(len(choice["text"]) for choice in choices) == 64 * 250


def test_a_reader_that_takes_nothing_is_dropped(serve):
    server = serve("--client-timeout=0.3")
    with server.connect(receive_buffer_bytes=4096).post(COMPLETIONS, BULKY) as slow:
        eventually(lambda: server.metrics()["generated_tokens_total"] > 0)
        server.wait_until_idle()
        assert not slow.rest().endswith(b"0\r\n\r\n")


def test_the_port_opens_while_the_model_loads(faulty):
    server = faulty(load=False)
    for response in [server.get("/health"), server.get("/v1/models"), server.post(COMPLETIONS, SHORT)]:
        assert ("loading" in response.error(503)["message"], response.headers["Retry-After"]) == (True, "1")
    assert server.metrics()["errors_total 503"] == 3
    assert server.tell("load").ready().get("/health").json() == {"status": "ok"}


def test_a_signal_during_loading_ends_the_server(faulty):
    server = faulty(load=False)
    server.process.terminate()
    assert server.wait() == 0


def test_a_model_that_cannot_load_or_a_taken_port_is_one_error(cli, server, tiny, tmp_path):
    assert "config.json" in cli.error("serve", tmp_path, "--port=0")
    assert f"port {server.port}" in cli.error("serve", tiny, f"--port={server.port}")


def test_health_fails_while_steps_stall_but_not_while_idle(faulty):
    server = faulty()
    time.sleep(0.6)
    assert server.get("/health").status == 200
    waiting = open_request(server, SHORT)
    eventually(lambda: server.get("/health").status != 200)
    assert "stalled" in server.get("/health").error(503)["message"]
    server.tell(MANY_STEPS)
    assert (waiting.response().status, server.get("/health").status) == (200, 200)


def test_a_device_failure_fails_open_requests_and_the_process(faulty):
    server = faulty()
    plain = open_request(server, ENDLESS)
    stream = server.client().completions.create(model="tiny", stream=True, **ENDLESS)
    server.tell("break")
    assert "fell off the bus" in plain.response().error(500)["message"]
    with pytest.raises(openai.APIError, match="fell off the bus"):
        list(stream)
    assert server.wait() == 1
    assert server.log().splitlines()[-1].startswith("error: the engine has stopped")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_drains(faulty, short_text, number):
    server = faulty()
    plain, stream = open_request(server, SHORT), open_request(server, SHORT | {"stream": True})
    with server.connect():  # an idle connection does not hold up the exit
        server.process.send_signal(number)
        server.wait_for_log("Finishing")
        for response in [server.get("/health"), server.post(COMPLETIONS, SHORT)]:
            assert "shutting down" in response.error(503)["message"]
        server.tell(MANY_STEPS)
        response = plain.response()
        assert (response.json()["choices"][0]["text"], response.headers["Connection"]) == (short_text, "close")
        assert stream.response().streamed_text() == short_text
        assert server.wait() == 0


@pytest.mark.parametrize("cause", ["timeout", "second signal"])
def test_a_drain_that_is_cut_short_says_so_even_if_the_device_hangs(faulty, cause):
    server = faulty(drain_s=1 if cause == "timeout" else 600)
    plain, stream = open_request(server, SHORT), open_request(server, SHORT | {"stream": True})
    eventually(lambda: select.select([stream.socket], [], [], 0)[0])
    server.process.terminate()
    if cause == "second signal":
        server.wait_for_log("Finishing")
        server.process.terminate()
    assert "shut down" in plain.response().error(503)["message"]
    assert "shut down" in stream.response().events()[-1]["error"]["message"]
    assert server.wait() == 0


CHUNKED = request_bytes("POST", COMPLETIONS, headers={"Content-Length": None, "Transfer-Encoding": "chunked"})
UNREADABLE = {
    "not HTTP": (400, b"\x16\x03\x01\x02\x00\r\n\r\n"),
    "bad length": (400, request_bytes("POST", COMPLETIONS, headers={"Content-Length": "-1"})),
    "two framings": (400, request_bytes("POST", COMPLETIONS, b"0\r\n\r\n", {"Transfer-Encoding": "chunked"})),
    "unknown framing": (400, CHUNKED.replace(b"chunked", b"gzip") + request_bytes("GET", "/health")),
    "bad chunk": (400, CHUNKED + b"xyz\r\n"),
    "long body": (413, request_bytes("POST", COMPLETIONS, b" " * MIB, {"Content-Length": 32 * MIB + 1})),
    "long chunk": (413, CHUNKED + b"2000001\r\n"),
    "long field": (431, request_bytes("GET", "/health", headers={"Cookie": "a" * 70_000})),
    "many fields": (431, request_bytes("GET", "/health", headers={f"X-{i}": "a" for i in range(10_000)})),
    "long path": (431, request_bytes("GET", "/" + "a" * 40_000)),
    "endless chunk line": (431, CHUNKED + b"1;" + b"a" * 200_000),
}


@pytest.mark.parametrize("case", UNREADABLE)
def test_a_request_that_breaks_http_or_a_limit_gets_one_error_and_is_closed(server, case):
    status, data = UNREADABLE[case]
    with server.connect() as connection:
        head, _, body = connection.send(data).rest().partition(b"\r\n\r\n")
    assert (int(head.split()[1]), list(json.loads(body))) == (status, ["error"])


def test_a_header_sent_in_pieces_has_the_same_limit(server):
    with server.connect() as connection:
        connection.send(b"GET /health HTTP/1.1\r\n")
        for _ in range(40):
            connection.send(b"X: " + b"a" * 1000 + b"\r\n")
            time.sleep(0.002)
        assert connection.send(b"\r\n").response().error(431)


def test_requests_at_the_limits_are_served(server):
    body = json.dumps(SHORT).encode().ljust(32 * MIB)
    assert server.post(COMPLETIONS, body, {"Cookie": "a" * 32_000}).status == 200


def test_bodies_in_transit_have_a_bound(server):
    unfinished = request_bytes("POST", COMPLETIONS, b" " * (30 * MIB))[:-1]
    large = json.dumps(SHORT).encode().ljust(32 * MIB)
    with contextlib.ExitStack() as held:
        for _ in range(8):
            held.enter_context(server.connect()).send(unfinished)
        assert server.post(COMPLETIONS, large).error(429)
        assert server.post(COMPLETIONS, SHORT).status == 200
    eventually(lambda: server.post(COMPLETIONS, large).status == 200)


def test_a_body_counts_towards_that_bound_until_it_is_answered(faulty):
    server = faulty(max_queue=16)
    large = json.dumps(SHORT).encode().ljust(30 * MIB)
    accepted = [server.connect().post(COMPLETIONS, large) for _ in range(8)]
    eventually(lambda: (now := server.metrics())["sequences_open"] == 8 and now["sequences_waiting"] >= 6)
    assert "large requests" in server.post(COMPLETIONS, large).error(429)["message"]
    server.tell(MANY_STEPS)
    assert [connection.response().status for connection in accepted] == [200] * 8
    eventually(lambda: server.post(COMPLETIONS, large).status == 200)


def test_a_small_request_does_not_wait_behind_large_ones(server):
    slow_to_parse = b'{"tokens": [64], "metadata": [' + b"1.5," * 400_000 + b"0]}"
    large = [server.connect().post("/detokenize", slow_to_parse) for _ in range(24)]
    eventually(lambda: select.select([connection.socket for connection in large], [], [], 0)[0])
    assert server.post("/detokenize", {"tokens": [64]}).status == 200
    answered = select.select([connection.socket for connection in large], [], [], 0)[0]
    assert len(answered) < 16  # in one queue, only those that the at most 8 readers hold could be left
    assert [connection.response().json() for connection in large] == [{"prompt": "a"}] * 24


def test_clients_that_trickle_or_idle_are_dropped(serve):
    server = serve("--client-timeout=0.3")
    idle = server.connect()
    for start in [b"GET /health HTTP/1.1\r\nX: ", request_bytes("POST", COMPLETIONS, headers={"Content-Length": MIB})]:
        with server.connect() as connection, pytest.raises(ConnectionError):
            connection.send(start)
            eventually(lambda: not connection.send(b" "))
    assert idle.rest() == b""


def test_chunked_bodies_and_expect_work(server, short_text):
    body = json.dumps(SHORT).encode()
    with server.connect() as connection:
        connection.send(CHUNKED + b"".join(b"1\r\n%c\r\n" % byte for byte in body) + b"0\r\n\r\n")
        assert connection.response().json()["choices"][0]["text"] == short_text
        connection.send(
            request_bytes("POST", COMPLETIONS, b"", {"Content-Length": len(body), "Expect": "100-continue"})
        )
        assert connection.socket.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        assert connection.send(body).response().json()["choices"][0]["text"] == short_text


def test_requests_sent_ahead_are_answered_in_order(faulty):
    server = faulty()
    with open_request(server, SHORT | {"stream": True}) as connection:
        connection.send(
            request_bytes("HEAD", "/") + request_bytes("GET", "/v1/models", headers={"Connection": "close"})
        )
        server.tell(MANY_STEPS)
        _, stream, head, models = connection.rest().split(b"HTTP/1.1 200 OK\r\n")
    assert stream.endswith(b"data: [DONE]\n\n\r\n0\r\n\r\n")
    assert head.index(b"\r\n\r\n") == len(head) - 4
    assert b'"object":"list"' in models


def test_http_1_0_gets_a_stream_without_chunks(server, short_text):
    with server.connect() as connection:
        response = connection.send(
            request_bytes("POST", COMPLETIONS, SHORT | {"stream": True}, version="1.0")
        ).response()
    assert (response.streamed_text(), response.headers["Transfer-Encoding"]) == (short_text, None)


def test_the_server_outlives_a_shortage_of_descriptors(serve):
    server = serve()
    # UBSan needs descriptors of its own when it first meets a type.
    assert server.post(COMPLETIONS, SHORT).status == 200
    server.wait_until_idle()
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (32, 32))
    connections = [server.connect().post(COMPLETIONS, SHORT) for _ in range(60)]
    for connection in connections:
        with connection:
            assert connection.response().status == 200
