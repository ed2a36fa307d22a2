"""Fixtures that start servers."""

import contextlib
import itertools
import os

import pytest
from cli_support import Program, edit_config, write_checkpoint
from server_support import Server


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    write_checkpoint(folder)
    edit_config(folder, max_position_embeddings=8192)
    return folder


@pytest.fixture(scope="session")
def cli(tessera, tmp_path_factory):
    return Program(tessera, tmp_path_factory.mktemp("hub"))


@pytest.fixture(scope="session")
def command(tessera, tiny):
    return [tessera, "serve", tiny, "--port=0", "--served-model-name=org/tiny", "--threads=1", "--kv-tokens=32768"]


@pytest.fixture(scope="session")
def server(command, cli, tmp_path_factory):
    """Shared by the tests that leave it as it was."""
    with Server([*command, "--max-model-len=256"], cli.environment, tmp_path_factory.mktemp("log") / "log") as server:
        yield server.ready()


@pytest.fixture(scope="session")
def client(server):
    return server.client()


@pytest.fixture(scope="session")
def smol(tessera, tmp_path_factory):
    command = [tessera, "serve", "HuggingFaceTB/SmolLM2-135M-Instruct", "--port=0", "--device=cpu", "--kv-tokens=2048"]
    with Server(command, os.environ, tmp_path_factory.mktemp("log") / "log") as server:
        yield server.ready()


@pytest.fixture
def launch(cli, tmp_path):
    numbers = itertools.count()
    with contextlib.ExitStack() as servers:
        yield lambda command, **environment: servers.enter_context(
            Server(command, cli.environment | environment, tmp_path / f"log{next(numbers)}")
        )


@pytest.fixture
def serve(launch, command):
    return lambda *flags, **environment: launch([*command, *flags], **environment).ready()


@pytest.fixture
def faulty(launch, build_dir, tiny):
    """A server whose steps wait for `tell`, which take at most 32 tokens, and which has stalled after half a second."""

    def start(max_batch=2, max_queue=2, drain_s=60, load=True):
        server = launch([build_dir / "faulty_server", tiny, max_batch, max_queue, drain_s]).listening()
        return server.tell("load").ready() if load else server

    return start
