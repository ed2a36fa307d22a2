#!/usr/bin/env python3
"""Puts one load on `tessera bench` and, through streaming HTTP clients, on `tessera serve`, and compares their speeds.

Both get random weights. Flags that this script does not know, such as --dtype, go to both.
"""

import argparse
import json
import os
import random
import selectors
import socket
import statistics
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
END_OF_STREAM = b"\r\n0\r\n\r\n"
TAIL_BYTES = 4096  # holds a stream's last events, which have its usage


class Server:
    def __init__(self, command: list[str]) -> None:
        environment = {name: value for name, value in os.environ.items() if name != "TESSERA_API_KEY"}
        self.started_at = time.monotonic()
        self.process = subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)

    def line_with(self, text: str) -> str:
        assert self.process.stderr
        line = ""
        for line in self.process.stderr:
            if text in line:
                return line
        raise SystemExit(f"the server stopped. {line}")

    def cpu_seconds(self) -> tuple[float, float]:
        """Of the whole process, and of its first thread, which does the HTTP."""

        def seconds(path: str) -> float:
            fields = Path(path).read_text().rpartition(")")[2].split()
            return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

        pid = self.process.pid
        return seconds(f"/proc/{pid}/stat"), seconds(f"/proc/{pid}/task/{pid}/stat")


def make_request(generator: random.Random, vocab_size: int, input_len: int, output_len: int) -> bytes:
    body = json.dumps(
        {
            "prompt": [generator.randrange(vocab_size) for _ in range(input_len)],
            "max_tokens": output_len,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
    )
    return f"POST /v1/completions HTTP/1.1\r\nHost: tessera\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


def num_tokens_in(tail: bytes) -> int:
    last_event = json.loads(tail.split(b"data: ")[-2].partition(b"\n")[0])
    if "error" in last_event:
        raise SystemExit(f"error: a request failed: {last_event['error']['message']}")
    return int(last_event["usage"]["completion_tokens"])


def tokens_per_second(port: int, num_clients: int, requests: list[bytes]) -> float:
    """Each client sends its next request when its last one ends. Only usage is parsed, so that Python keeps up."""
    tails = {socket.create_connection(("127.0.0.1", port)): b"" for _ in range(num_clients)}
    waiting = list(requests)
    num_tokens = 0
    with selectors.DefaultSelector() as selector:
        start = time.monotonic()
        for client in tails:
            selector.register(client, selectors.EVENT_READ, client)
            client.sendall(waiting.pop())
        while selector.get_map():
            for key, _ in selector.select():
                client = key.data
                data = client.recv(1 << 16)
                if not data or not (tails[client] or data.startswith(b"HTTP/1.1 200")):
                    raise SystemExit(f"error: the server refused a request or hung up: {data.decode()}")
                tails[client] = (tails[client] + data)[-TAIL_BYTES:]
                if not tails[client].endswith(END_OF_STREAM):
                    continue
                num_tokens += num_tokens_in(tails[client])
                tails[client] = b""
                if waiting:
                    client.sendall(waiting.pop())
                else:
                    selector.unregister(client)
                    client.close()
        return num_tokens / (time.monotonic() - start)


def measure_server(command: list[str], arguments: argparse.Namespace) -> dict[str, float]:
    vocab_size = json.loads((arguments.model / "config.json").read_text())["vocab_size"]
    generator = random.Random(0)
    warm_up, *runs = (
        [make_request(generator, vocab_size, arguments.input_len, arguments.output_len) for _ in range(count)]
        for count in [arguments.clients] + [arguments.requests] * arguments.runs
    )
    server = Server(command)
    try:
        port = int(server.line_with("Listening on").rpartition(":")[2])
        server.line_with("Running on")
        loaded_at = time.monotonic()
        server.line_with("Ready")
        ready_at = time.monotonic()
        tokens_per_second(port, arguments.clients, warm_up)
        start, (all_before, http_before) = time.monotonic(), server.cpu_seconds()
        speed = statistics.median(tokens_per_second(port, arguments.clients, requests) for requests in runs)
        seconds, (all_after, http_after) = time.monotonic() - start, server.cpu_seconds()
    finally:
        server.process.terminate()
        server.process.wait()
    return {
        "serve_tokens_per_s": speed,
        "start_to_ready_s": ready_at - server.started_at,
        "loaded_to_ready_s": ready_at - loaded_at,
        "process_cores": (all_after - all_before) / seconds,
        "http_thread_cores": (http_after - http_before) / seconds,
    }


def measure_bench(command: list[str], arguments: argparse.Namespace) -> dict[str, float]:
    sizes = [f"--batch={arguments.clients}", f"--input-len={arguments.input_len}"]
    sizes += [
        f"--output-len={arguments.output_len}",
        "--requests",
        ",".join([str(arguments.requests)] * arguments.runs),
    ]
    result = subprocess.run([*command, *sizes, "--json"], capture_output=True, text=True)
    if result.returncode != 0:
        raise SystemExit(result.stderr)
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    speed = statistics.median(row["output_tokens_per_s"] for row in rows)
    return {"bench_tokens_per_s": speed, "bench_load_s": rows[0]["load_s"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", type=Path, help="a folder with a config.json, such as bench/shapes/llama-3.1-8b")
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--input-len", type=int, default=128)
    parser.add_argument("--output-len", type=int, default=128)
    parser.add_argument("--requests", type=int, help="in each run; default: one for each client")
    parser.add_argument("--runs", type=int, default=3, help="the median counts")
    arguments, engine_flags = parser.parse_known_args()
    arguments.requests = arguments.requests or arguments.clients

    program = str(arguments.build / "tessera")
    common = [str(arguments.model), "--random-weights", f"--max-batch={arguments.clients}", *engine_flags]
    figures = measure_bench([program, "bench", *common], arguments)
    figures |= measure_server([program, "serve", *common, "--port=0"], arguments)
    figures["serve_over_bench"] = figures["serve_tokens_per_s"] / figures["bench_tokens_per_s"]
    print(json.dumps({name: round(value, 3) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
