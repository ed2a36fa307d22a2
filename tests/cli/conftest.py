"""Fixtures for the tests of the command line."""

import shutil

import pytest
from cli_support import Program, write_checkpoint


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    write_checkpoint(folder)
    return folder


@pytest.fixture
def editable(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture
def cli(tessera, tmp_path):
    return Program(tessera, tmp_path / "hub")
