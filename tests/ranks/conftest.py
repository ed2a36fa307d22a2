"""Fixtures for the tests of several ranks, which borrow their models and clients from other folders."""

import functools
import os
import sys
from pathlib import Path

import pytest
from cli_support import Program, edit_config, write_checkpoint

sys.path += [str(Path(__file__).parent.parent / folder) for folder in ("model", "quantization", "server")]


@pytest.fixture(scope="session")
def cli(tessera, tmp_path_factory):
    program = Program(tessera, tmp_path_factory.mktemp("hub"))
    # An mpirun that is killed leaves its files behind.
    program.environment |= {"PATH": os.environ["PATH"], "TMPDIR": str(tmp_path_factory.mktemp("mpi"))}
    return program


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Its greedy answers are endless."""
    folder = tmp_path_factory.mktemp("tiny")
    write_checkpoint(folder)
    edit_config(folder, max_position_embeddings=1 << 15)
    return folder


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    from ranks_models import write  # slow to import

    return functools.cache(lambda name: write(name, tmp_path_factory.mktemp(name)))
