"""How ranks start, what they hold, and how they end."""

import copy
import json
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from cli_support import edit_config, json_lines, only_error
from ranks_support import (
    BOTH,
    LOCAL_MPIRUN,
    PP2,
    TP2,
    assert_all_end,
    family_of,
    may_borrow_descriptors,
    ranks_among,
    start_endless_answers,
    status_of,
)
from server_support import Server, eventually

SHAPES = Path(__file__).parents[2] / "bench" / "shapes"


@pytest.fixture
def serve(cli, tiny, tmp_path):
    def start(*flags, launcher=(), folder=tiny):
        command = [*launcher, cli.path, "serve", folder, "--port=0", "--threads=1", *flags]
        return Server(command, cli.environment, tmp_path / "log")

    return start


@pytest.mark.parametrize(
    ("shape", "flags"),
    [("llama-2-70b", ()), ("llama-2-13b", ("--quantize=w4a16",)), ("qwen3-30b-a3b", ())],
    ids=["dense", "int4", "experts"],
)
def test_each_rank_has_at_most_115_percent_of_its_share_of_the_weights(shape, flags, cli):
    def info(*split):
        return cli.json("info", SHAPES / shape, "--json", *flags, *split)[0]

    whole = info()
    for split in (TP2, PP2, BOTH, ("--tp=4", "--pp=3")):
        facts = info(*split)
        weights = [rank["weight_bytes"] for rank in facts["ranks"]]
        assert len(weights) == facts["tp"] * facts["pp"]
        assert whole["weight_bytes"] <= sum(weights) == facts["weight_bytes"]
        assert max(weights) <= 1.15 * whole["weight_bytes"] / len(weights)
        stages = facts["ranks"][:: facts["tp"]]
        layers = [stage["first_layer"] + index for stage in stages for index in range(stage["num_layers"])]
        assert layers == list(range(whole["num_layers"]))


def test_info_prints_a_line_for_each_rank(cli, tiny):
    lines = cli("info", tiny, *BOTH).stdout.decode().splitlines()
    assert lines[-5].split()[:4] == ["rank", "first_layer", "num_layers", "weight_bytes"]
    assert [line.split()[:3] for line in lines[-4:]] == [[str(rank), str(rank // 2), "1"] for rank in range(4)]


def test_a_split_that_does_not_divide_is_refused_with_those_that_do(cli, tiny):
    large = SHAPES / "llama-2-13b"
    assert "40 attention heads. Use --tp 1, 2, 4, 8;" in cli.error("info", large, "--tp=3")
    assert "13824 columns" in cli.error("info", large, "--tp=5")
    assert "Use --tp 1, 2, 4;" in cli.error("info", large, "--tp=8", "--quantize=w4a8")
    assert "Use --pp 1 to 2" in cli.error("run", tiny, "hi", "--pp=3")


def test_what_is_missing_or_does_not_fit_is_one_error(cli, tiny):
    assert "rank 0's part of the model does not fit" in cli.error("run", tiny, "hi", *TP2, "--memory-fraction=1e-9")
    bare = copy.copy(cli)
    bare.environment = cli.environment | {"PATH": str(tiny)}
    assert "apt install openmpi-bin" in bare.error("run", tiny, "hi", *TP2)


def test_run_reads_standard_input_however_it_is_started(cli, tiny):
    arguments = ("run", tiny, "--max-tokens=20")
    expected = cli(*arguments, stdin=b"hello").stdout
    assert cli(*arguments, *PP2, stdin=b"hello").stdout == expected
    launched = [*LOCAL_MPIRUN, "-np", "2", cli.path, *arguments, *TP2]
    result = subprocess.run(launched, input=b"hello", capture_output=True, env=cli.environment, timeout=120)
    assert (result.returncode, result.stdout) == (0, expected), result.stderr


def test_a_launcher_with_the_wrong_number_of_ranks_is_refused(cli, tiny):
    launched = [*LOCAL_MPIRUN, "-np", "2", cli.path, "run", tiny, "hi", *BOTH]
    result = subprocess.run(launched, capture_output=True, text=True, env=cli.environment, timeout=120)
    assert result.returncode == 1
    assert result.stderr.count("error: --tp and --pp ask for 4 ranks, but 2 were launched") == 1


def test_an_idle_server_rests_and_stops_cleanly(serve):
    with serve(*BOTH) as server:
        server.ready().post("/v1/completions", {"prompt": "a", "max_tokens": 3}).json()
        family = family_of(server.process.pid)
        assert sorted(ranks_among(family)) == [0, 1, 2, 3]

        def cpu_seconds():
            return sum(int(ticks) for pid in family for ticks in status_of(pid)[11:13]) / os.sysconf("SC_CLK_TCK")

        time.sleep(0.5)
        before = cpu_seconds()
        time.sleep(2)
        assert cpu_seconds() - before < 0.2  # one rank that spun would take ten times this
        server.process.terminate()
        assert server.wait() == 0
        assert not any(map(status_of, family))


@pytest.mark.parametrize(
    ("split", "rank", "how", "launcher"),
    [
        (TP2, 1, signal.SIGKILL, ()),
        (BOTH, 2, signal.SIGKILL, ()),
        (PP2, 1, signal.SIGKILL, (*LOCAL_MPIRUN, "-np", "2")),
        (PP2, 1, signal.SIGSTOP, ()),
    ],
    ids=["tp", "tp-and-pp", "mpirun", "frozen"],
)
def test_a_lost_rank_fails_open_requests_and_ends_every_process(split, rank, how, launcher, serve):
    with serve(*split, launcher=launcher) as server:
        connections = start_endless_answers(server.ready())
        family = family_of(server.process.pid)
        os.kill(ranks_among(family)[rank], how)
        lost_at = time.monotonic()
        for connection in connections:
            with connection:
                assert re.search(rb'data: \{"error":\{"message":"[^"]*rank %d [^"]* is lost' % rank, connection.rest())
        assert_all_end(family, lost_at)
        assert server.wait() != 0


def test_the_others_end_with_rank_0(serve):
    with serve(*TP2) as server:
        connections = start_endless_answers(server.ready())
        family = family_of(server.process.pid)
        server.process.kill()
        assert_all_end(family, time.monotonic())
        server.wait()
        for connection in connections:
            connection.close()


def test_an_interrupt_while_they_start_leaves_no_rank(cli, tiny):
    with cli.start("batch", tiny, "-", *TP2) as process:
        family = eventually(lambda: len(found := family_of(process.pid)) == 4 and found)  # with mpirun and its rank 0
        process.kill()
        assert_all_end(family, time.monotonic())


def test_a_rank_lost_while_they_start_ends_every_process(cli, tiny):
    with cli.start("batch", tiny, "-", *TP2) as process:
        family = eventually(lambda: len(found := family_of(process.pid)) == 4 and found)
        os.kill(eventually(lambda: ranks_among(family).get(1)), signal.SIGKILL)
        assert_all_end(family, time.monotonic())
        assert "is lost" in only_error(cli.finish(process, status=1))


def test_ranks_on_one_machine_listen_on_loopback_alone(serve):
    with serve(*TP2) as server:
        family = family_of(server.ready().process.pid)
        lines = subprocess.run(["ss", "-Hltnp"], capture_output=True, text=True, check=True).stdout.splitlines()
    addresses = [line.split()[3] for line in lines if any(f"pid={pid}," in line for pid in family)]
    assert len(addresses) > 1  # the server's and mpirun's
    exposed = [address for address in addresses if not re.match(r"127\.0\.0\.1:|.*%lo:", address)]
    if exposed and not may_borrow_descriptors():
        pytest.skip("this system forbids pidfd_getfd")
    assert not exposed


def test_a_batch_that_waits_for_input_ends_when_a_rank_is_lost(cli, tiny):
    with cli.start("batch", tiny, "-", *TP2) as process:
        process.stdin.write(json_lines([{"prompt": "a", "max_tokens": 2}]))
        process.stdin.flush()
        assert "choices" in json.loads(process.stdout.readline())
        family = family_of(process.pid)
        os.kill(ranks_among(family)[1], signal.SIGKILL)
        assert_all_end(family, time.monotonic())
        assert "rank 1" in only_error(cli.finish(process, status=1))


@pytest.mark.acceptance
def test_a_rank_holds_no_more_memory_than_its_shard(serve, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8, "num_hidden_layers": 8}
    edit_config(folder, **sizes, num_key_value_heads=2)

    def resident_bytes(*split):
        with serve("--random-weights", *split, folder=folder) as server:
            ranks = ranks_among(family_of(server.ready().process.pid)).values()
            return [int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) for pid in ranks]

    [whole] = resident_bytes()
    assert max(resident_bytes(*BOTH)) <= 1.15 * whole / 4
