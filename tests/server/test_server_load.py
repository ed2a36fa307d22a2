"""Many clients at once. TESSERA_SOAK_REQUESTS sets the length of the soak."""

import asyncio
import json
import os
import random
import re
import resource
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
from cli_support import json_lines
from server_support import COMPLETIONS, PATIENCE_S, request_bytes

MAX_STREAMS = 1000
MALFORMED = [
    b"nonsense\r\n\r\n",
    request_bytes("POST", COMPLETIONS, b'{"prompt": '),
    request_bytes("POST", COMPLETIONS, b'{"prompt": "\xff"}'),
    request_bytes("POST", COMPLETIONS, b"[" * 1000),
    request_bytes("POST", COMPLETIONS, {"prompt": [1, 10**6], "stream": True}),
    request_bytes("POST", COMPLETIONS, {"prompt": "a" * 300}),
    request_bytes("POST", COMPLETIONS, {"prompt": "a", "temperature": "hot"}),
    request_bytes("POST", COMPLETIONS, headers={"Content-Length": 1 << 40}),
    request_bytes("POST", "/nowhere", {}),
]


def test_the_load_script_measures_both_sides(build_dir, cli, tiny):
    script = Path(__file__).parents[2] / "bench/serve_load.py"
    sizes = ["--clients=4", "--requests=6", "--input-len=8", "--output-len=8", "--threads=1"]
    output = subprocess.check_output([sys.executable, script, tiny, "--build", build_dir, *sizes], env=cli.environment)
    assert json.loads(output)["serve_over_bench"] > 0


@pytest.fixture(autouse=True)
def many_files():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (before[1], before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_a_thousand_streams_are_open_at_once(faulty, server):
    requests = [{"prompt": str(digit), "max_tokens": 4, "stream": True} for digit in range(10)]
    expected = [server.post(COMPLETIONS, request).streamed_text() for request in requests]
    gated = faulty(max_batch=32, max_queue=MAX_STREAMS - 32)
    streams = [gated.connect().post(COMPLETIONS, request) for request in requests * (MAX_STREAMS // 10)]
    gated.wait_for(sequences_open=MAX_STREAMS)
    gated.tell(10**6)
    assert [stream.response().streamed_text() for stream in streams] == expected * (MAX_STREAMS // 10)
    gated.wait_until_idle()


def resident_bytes(process):
    return int(Path(f"/proc/{process.pid}/statm").read_text().split()[1]) * resource.getpagesize()


async def send_one(port, generator, cases):
    """A fifth of the requests are malformed, and a tenth are abandoned. Each of the rest must get its exact text."""
    request, expected = generator.choice(cases)
    stream, fate = generator.random() < 0.8, generator.random()
    data = request_bytes("POST", COMPLETIONS, request | {"stream": stream}, {"Connection": "close"})
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        if fate < 0.2:
            writer.write(generator.choice(MALFORMED))
            assert (await reader.readline()).startswith(b"HTTP/1.1 4")
        elif fate < 0.3:
            writer.write(data[: generator.randrange(len(data))] if fate < 0.22 else data)
            await (reader.readuntil(b"data: ") if stream and fate > 0.26 else asyncio.sleep(generator.random() / 10))
        else:
            writer.write(data)
            head, _, body = (await reader.read()).partition(b"\r\n\r\n")
            assert head.startswith(b"HTTP/1.1 200"), body
            assert not stream or b"data: [DONE]" in body
            objects = map(json.loads, re.findall(rb"data: (\{.*)\n", body) if stream else [body])
            assert "".join(one["choices"][0]["text"] for one in objects) == expected
    finally:
        writer.transport.abort()


@pytest.mark.parametrize(
    "num_requests",
    [400, pytest.param(int(os.environ.get("TESSERA_SOAK_REQUESTS", 20_000)), marks=pytest.mark.acceptance)],
)
def test_a_soak_loses_no_request_page_or_memory(launch, tessera, cli, tiny, num_requests):
    generator = random.Random(0)
    requests = [
        {
            "prompt": "ab" * generator.randrange(50) + str(seed),
            "max_tokens": generator.randrange(1, 150),
            "temperature": generator.choice([0, 0.1]),
            "seed": seed,
        }
        for seed in range(100)
    ]
    answers = cli.json("batch", tiny, "-", "--threads=1", stdin=json_lines(requests))
    cases = [(request, answer["choices"][0]["text"]) for request, answer in zip(requests, answers, strict=True)]
    # The cache is too small for the batch, so sequences are preempted.
    server = launch([tessera, "serve", tiny, "--port=0", "--threads=1", "--max-context=256", "--kv-tokens=512"]).ready()
    numbers = iter(range(num_requests))
    memory = []

    async def client():
        for number in numbers:
            await asyncio.wait_for(send_one(server.port, random.Random(number), cases), 5 * PATIENCE_S)
            memory.append(resident_bytes(server.process))

    async def clients():
        await asyncio.gather(*(client() for _ in range(min(MAX_STREAMS, num_requests // 4))))

    asyncio.run(clients())
    server.wait_until_idle()
    assert server.metrics()["preemptions_total"] > 0
    assert "warning" not in server.log()
    if num_requests < 4 * MAX_STREAMS:  # memory has not yet reached its level
        return
    midway, last = (statistics.median(memory[start * num_requests // 4 :][: num_requests // 4]) for start in (1, 3))
    print(f"resident: {midway / 1e6:.1f} MB in the second quarter, {last / 1e6:.1f} MB in the last")
    assert last < midway + (4 << 20)
