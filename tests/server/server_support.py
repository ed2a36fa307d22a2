"""Starts a server on 127.0.0.1, and talks to it with OpenAI's client, with plain HTTP, or byte by byte."""

import http.client
import json
import re
import socket
import subprocess
import time
from dataclasses import dataclass
from email.message import Message

from prometheus_client.parser import text_string_to_metric_families

PATIENCE_S = 60
CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"


def eventually(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result


@dataclass
class Response:
    status: int
    headers: Message
    body: bytes

    def json(self):
        assert self.status == 200, self.body
        return json.loads(self.body)

    def error(self, status):
        """OpenAI's error object, with exactly its four members."""
        assert (self.status, self.headers["Content-Type"]) == (status, "application/json"), self.body
        error = json.loads(self.body)["error"]
        assert set(error) == {"message", "type", "param", "code"}
        return error

    def events(self):
        assert self.status == 200, self.body
        assert self.headers["Content-Type"].startswith("text/event-stream")
        *events, done, rest = self.body.decode().split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        assert all(event.startswith("data: ") for event in events)
        return [json.loads(event.removeprefix("data: ")) for event in events]

    def streamed_text(self):
        return "".join(choice["text"] for event in self.events() for choice in event["choices"])


def request_bytes(method, path, body=b"", headers=None, version="1.1"):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    fields = {"Host": "127.0.0.1", "Content-Length": len(body)} | (headers or {})
    lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items() if value is not None)
    return f"{method} {path} HTTP/{version}\r\n{lines}\r\n".encode("latin-1") + body


class Connection:
    def __init__(self, port, receive_buffer_bytes=None):
        self.socket = socket.socket()
        if receive_buffer_bytes:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer_bytes)
        self.socket.settimeout(PATIENCE_S)
        self.socket.connect(("127.0.0.1", port))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.socket.close()

    def send(self, data):
        self.socket.sendall(data)
        return self

    def post(self, path, body):
        return self.send(request_bytes("POST", path, body))

    def response(self, method="GET"):
        with http.client.HTTPResponse(self.socket, method=method) as raw:
            raw.begin()
            return Response(raw.status, raw.headers, raw.read())

    def rest(self):
        """All that comes until the server closes the connection."""
        return b"".join(iter(lambda: self.socket.recv(1 << 16), b""))


class Server:
    def __init__(self, command, environment, log_path):
        self.log_path = log_path
        with log_path.open("wb") as log:
            self.process = subprocess.Popen(
                [str(word) for word in command], env=environment, stdin=subprocess.PIPE, stderr=log, bufsize=0
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        """A server that still runs must stop cleanly."""
        try:
            if self.process.poll() is None:
                self.process.terminate()
                eventually(lambda: "Finishing" in self.log() or self.process.poll() is not None)
                self.process.terminate()
                assert self.wait() == 0, self.log()
            assert "Sanitizer" not in self.log()
        finally:
            self.process.kill()
            self.process.stdin.close()

    def log(self):
        return self.log_path.read_text(errors="replace")

    def wait_for_log(self, pattern):
        def found():
            running = self.process.poll() is None
            match = re.search(pattern, self.log())
            assert match or running, self.log()
            return match

        return eventually(found)

    def listening(self):
        self.port = int(self.wait_for_log(r"Listening on http://127\.0\.0\.1:(\d+)\n")[1])
        self.url = f"http://127.0.0.1:{self.port}"
        return self

    def ready(self):
        self.wait_for_log("Ready")
        return self.listening()

    def wait(self):
        return self.process.wait(PATIENCE_S)

    def tell(self, line):
        """For faulty_server."""
        self.process.stdin.write(f"{line}\n".encode())
        return self

    def client(self, api_key="none"):
        import openai  # slow to import

        direct = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0, http_client=direct)

    def connect(self, **options):
        return Connection(self.port, **options)

    def call(self, method, path, body=b"", headers=None):
        with self.connect() as connection:
            return connection.send(request_bytes(method, path, body, headers)).response(method)

    def get(self, path, headers=None):
        return self.call("GET", path, headers=headers)

    def post(self, path, body, headers=None):
        return self.call("POST", path, body, headers)

    def metrics(self):
        """By name, less `tessera_`, and then any label's value: `errors_total 429`."""
        families = text_string_to_metric_families(self.get("/metrics").body.decode())
        return {
            " ".join([sample.name.removeprefix("tessera_"), *sample.labels.values()]): sample.value
            for family in families
            for sample in family.samples
        }

    def wait_for(self, **values):
        eventually(lambda: values.items() <= self.metrics().items())

    def wait_until_idle(self):
        self.wait_for(sequences_open=0, sequences_waiting=0, sequences_running=0, kv_cache_usage_ratio=0)
