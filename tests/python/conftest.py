"""Makes the built package importable, and loads a tiny model."""

import os
import sys
from pathlib import Path

import pytest
from cli_support import write_checkpoint

PACKAGES = Path(__file__).resolve().parents[2] / os.environ.get("TESSERA_BUILD_DIR", "build") / "python"
sys.path.insert(0, str(PACKAGES))


@pytest.fixture(scope="session")
def python_environment():
    """For another interpreter that imports the package."""
    return os.environ | {"PYTHONPATH": str(PACKAGES)}


@pytest.fixture(scope="session")
def letters(tmp_path_factory):
    """Its tokens are bytes, and its greedy answers are endless letters."""
    folder = tmp_path_factory.mktemp("letters")
    write_checkpoint(folder)
    return folder


@pytest.fixture(scope="session")
def llm(letters):
    from tessera import LLM

    with LLM(letters, device="cpu", threads=1) as loaded:
        yield loaded
