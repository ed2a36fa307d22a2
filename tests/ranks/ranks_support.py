"""Requests that use every path of a step, what it means for two runs to agree, and a view of the ranks' processes."""

import contextlib
import ctypes
import os
import random
import shlex
import signal
import subprocess
import time
from pathlib import Path

import pytest
from cli_support import json_lines

TP2, PP2, BOTH = ("--tp=2",), ("--pp=2",), ("--tp=2", "--pp=2")
# Prompts are cut into chunks, and the cache is so small that sequences are preempted.
CRAMPED = ("--threads=1", "--max-step-tokens=48", "--max-batch=8", "--max-context=160", "--kv-tokens=320")
# For a launcher that a test runs: shared memory and loopback alone.
LOCAL_MPIRUN = shlex.split(
    "mpirun --allow-run-as-root --oversubscribe --bind-to none --mca plm_rsh_agent false"
    " --mca pml ob1 --mca btl self,vader --mca oob_tcp_if_include lo"
)


def prompt(length, seed, vocab_size=256):
    return random.Random(seed).choices(range(1, vocab_size), k=length)


def plain_requests():
    scored = {"temperature": 0, "max_tokens": 8, "logprobs": 5, "ignore_eos": True}
    return [scored | {"prompt": prompt(70, 0), "prompt_logprobs": 0}, scored | {"prompt": prompt(5, 1)}]


def varied_requests():
    base = {"temperature": 0, "max_tokens": 12, "logprobs": 5, "ignore_eos": True}
    options = [
        {"prompt": [*prompt(100, 0), 129, 130, 258], "prompt_logprobs": 3},
        {"prompt": prompt(40, 1), "beam_width": 3, "n": 2},
        {"prompt": prompt(4, 2) * 6, "max_tokens": 40},
        {"prompt": prompt(33, 3), "temperature": 0.8, "seed": 1, "n": 2, "repetition_penalty": 1.3},
        {"prompt": prompt(9, 4), "draft_token_ids": [5, 6], "draft_acceptance_threshold": 0.001, "temperature": 1},
        {"prompt": prompt(70, 0), "logit_bias": {"200": 3}, "max_tokens": 30},
        {"prompt": prompt(1, 5), "max_tokens": 1},
    ]
    return [{"seed": 0} | base | each for each in options]


def answers(cli, folder, requests, *flags):
    responses = cli.json("batch", folder, "-", *flags, stdin=json_lines(requests))
    assert len(responses) == len(requests)
    return [response["choices"] for response in responses]


def assert_same(ours, expected, tolerance=1e-4):
    """Tokens and texts are equal, and log-probabilities differ by no more than fp32's sums in another order."""
    if isinstance(expected, dict):
        assert ours.keys() == expected.keys()
        ours, expected = [ours[key] for key in expected], list(expected.values())
    if isinstance(expected, list):
        for pair in zip(ours, expected, strict=True):
            assert_same(*pair, tolerance)
    else:
        assert ours == (pytest.approx(expected, abs=tolerance) if isinstance(expected, float) else expected)


def error_of(requests, choices, score):
    """The error in the log-probabilities of whatever tokens were chosen, where `score` answers requests exactly. The
    largest fifth are left out: a last bit may give a token another expert."""
    pairs = [(request["prompt"], choice) for request, each in zip(requests, choices, strict=True) for choice in each]
    truths = score([{"prompt": ids + each["token_ids"], "max_tokens": 0, "prompt_logprobs": 0} for ids, each in pairs])
    errors = []
    for (ids, choice), [truth] in zip(pairs, truths, strict=True):
        tokens = ids + choice["token_ids"]
        exact = [
            scores and scores[str(id)]["logprob"] for id, scores in zip(tokens, truth["prompt_logprobs"], strict=True)
        ]
        errors += [a - b for a, b in zip(choice["logprobs"]["token_logprobs"], exact[len(ids) :], strict=True)]
        for place, scores in enumerate(choice.get("prompt_logprobs") or []):
            errors += [scores[str(ids[place])]["logprob"] - exact[place]] if scores else []
    return sorted(map(abs, errors))[len(errors) * 4 // 5]


def status_of(pid):
    """The fields of /proc/PID/stat from the state on, or None once the process has ended."""
    with contextlib.suppress(OSError):
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
        return fields if fields[0] != "Z" else None


def family_of(pid):
    """The process and all its descendants."""
    parents = {
        int(name): int(fields[1]) for name in os.listdir("/proc") if name.isdigit() and (fields := status_of(name))
    }
    family = [pid]
    for member in family:
        family += [child for child, parent in parents.items() if parent == member]
    return family


def ranks_among(pids):
    """Process ids by rank. One that started the others is rank 0."""
    ranks = {}
    for pid in pids:
        if Path(f"/proc/{pid}/comm").read_text() == "tessera\n":
            variables = dict(
                entry.partition("=")[::2] for entry in Path(f"/proc/{pid}/environ").read_text().split("\0")
            )
            ranks[int(variables.get("PMIX_RANK", 0))] = pid
    return ranks


def may_borrow_descriptors():
    """Whether a parent may call pidfd_getfd on its child."""
    pidfd_getfd = 438
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        process = os.pidfd_open(child.pid)
        borrowed = ctypes.CDLL(None).syscall(pidfd_getfd, process, 0, 0)
        os.close(process)
    if borrowed >= 0:
        os.close(borrowed)
    return borrowed >= 0


def assert_all_end(pids, since):
    """Within the 10 s that are promised."""
    while (left := [pid for pid in pids if status_of(pid)]) and time.monotonic() < since + 10:
        time.sleep(0.05)
    for pid in left:
        os.kill(pid, signal.SIGKILL)
    assert not left


def start_endless_answers(server, count=3):
    """Connections whose streams have begun."""
    body = {"prompt": "a", "max_tokens": 30000, "stream": True, "temperature": 0}
    connections = [server.connect().post("/v1/completions", body) for _ in range(count)]
    server.wait_for(sequences_running=count)
    return connections
