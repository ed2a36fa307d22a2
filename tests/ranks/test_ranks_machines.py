"""Ranks on two machines: network namespaces with host names of their own, which only a pair of links joins."""

import copy
import os
import re
import signal
import subprocess
import sys
import time
from dataclasses import dataclass

import pytest
from cli_support import json_lines
from ranks_support import BOTH, CRAMPED, PP2, TP2, answers, assert_all_end, assert_same, ranks_among, varied_requests

pytestmark = pytest.mark.acceptance

SUBNET = "192.0.2"  # reserved for examples; neither namespace has a route out


def ip(*words):
    return subprocess.run(["ip", *words], capture_output=True, text=True, check=True).stdout


@dataclass
class Machines:
    names: list[str]
    agent: str

    def mpirun(self, *ranks_on_each):
        hosts = ",".join(f"{SUBNET}.{index + 1}:{count}" for index, count in enumerate(ranks_on_each))
        settings = {"plm_rsh_agent": self.agent, "pml": "ob1", "btl": "self,vader,tcp"}
        settings |= {"btl_tcp_if_include": f"{SUBNET}.0/24", "oob_tcp_if_include": f"{SUBNET}.0/24"}
        words = ["ip", "netns", "exec", self.names[0], "mpirun", "--allow-run-as-root", "--bind-to", "none"]
        return [*words, "--host", hosts, *(word for pair in settings.items() for word in ("--mca", *pair))]

    def pids(self):
        return [int(pid) for name in self.names for pid in ip("netns", "pids", name).split()]


@pytest.fixture
def machines(tmp_path):
    names = [f"tessera-{os.getpid()}-{end}" for end in "ab"]
    try:
        ip("netns", "add", names[0])
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"network namespaces need `ip` and root: {getattr(error, 'stderr', error)}")
    agent = tmp_path / "agent"  # stands in for ssh
    agent.write_text(f'#!/bin/sh\nshift\nexec ip netns exec {names[1]} unshare --uts sh -c "hostname second; $*"\n')
    agent.chmod(0o755)
    made = Machines(names[:1], str(agent))
    try:
        ip("netns", "add", names[1])
        made.names = names
        ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", names[1])
        for index, name in enumerate(names):
            ip("-n", name, "address", "add", f"{SUBNET}.{index + 1}/24", "dev", "wire")
            for link in ("wire", "lo"):
                ip("-n", name, "link", "set", link, "up")
        yield made
    finally:
        for pid in made.pids():
            os.kill(pid, signal.SIGKILL)
        for name in made.names:
            ip("netns", "delete", name)


@pytest.mark.parametrize(
    ("name", "split", "ranks_on_each"),
    [("dense", TP2, (1, 1)), ("experts", PP2, (1, 1)), ("gptq-zeros-act-order", BOTH, (1, 3))],
)
def test_two_machines_give_one_processs_logits(name, split, ranks_on_each, machines, cli, model):
    launched = copy.copy(cli)
    launched.start = lambda *arguments: subprocess.Popen(
        [*machines.mpirun(*ranks_on_each), cli.path, *arguments], env=cli.environment, stdin=-1, stdout=-1, stderr=-1
    )
    ours = answers(launched, model(name), varied_requests(), *CRAMPED, "--draft=ngram", *split)
    assert_same(ours, answers(cli, model(name), varied_requests(), *CRAMPED))


# Runs beside the server, since no connection reaches it from outside.
CLIENT = """
import sys, urllib.request
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
for line in opener.open("http://127.0.0.1:8000/v1/completions", sys.stdin.buffer.read()):
    print(line.decode(), end="", flush=True)
"""


# With recovery, mpirun leaves the other ranks alone, as srun does.
@pytest.mark.parametrize(("loss", "flags"), [("process", ()), ("process", ("--enable-recovery",)), ("network", ())])
def test_a_rank_lost_on_another_machine_fails_requests_and_ends_the_rest(loss, flags, machines, cli, tiny):
    command = [*machines.mpirun(1, 1), *flags, cli.path, "serve", tiny, "--threads=1", *TP2]
    with subprocess.Popen(command, env=cli.environment, stdin=subprocess.DEVNULL, stderr=-1, text=True) as server:
        try:
            assert any("Ready" in line for line in server.stderr)
            ranks = ranks_among(machines.pids())
            ask = ["ip", "netns", "exec", machines.names[0], sys.executable, "-c", CLIENT]
            with subprocess.Popen(ask, stdin=-1, stdout=-1) as client:
                client.stdin.write(json_lines([{"prompt": "a", "max_tokens": 30000, "stream": True, "temperature": 0}]))
                client.stdin.close()
                assert b"choices" in client.stdout.readline()
                if loss == "process":
                    os.kill(ranks[1], signal.SIGKILL)
                else:
                    ip("-n", machines.names[1], "link", "set", "wire", "down")
                lost_at = time.monotonic()
                assert re.search(rb'data: \{"error"', client.stdout.read())
            assert_all_end(ranks.values(), lost_at)
        finally:
            server.kill()
