"""Fixtures that every Python test shares. Nothing slow to import belongs here."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


def gpu_present():
    """The same rule as the program's own `--device auto`."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    hidden = visible is not None and (visible == "" or visible.startswith("-"))
    return not hidden and Path("/dev/nvidiactl").exists()


@pytest.fixture(scope="session")
def build_dir():
    return ROOT / os.environ.get("TESSERA_BUILD_DIR", "build")


@pytest.fixture(scope="session")
def tessera(build_dir):
    program = build_dir / "tessera"
    if not program.is_file():
        pytest.fail(f"{program} is missing: run `make`, or set TESSERA_BUILD_DIR")
    return program


@pytest.fixture(scope="session")
def corpus():
    folder = os.environ.get("TESSERA_CORPUS")
    if not folder:
        pytest.skip("TESSERA_CORPUS does not name a folder of published tokenizers and templates")
    if not Path(folder).is_dir():
        pytest.fail(f"TESSERA_CORPUS is {folder}, which is not a folder")
    return Path(folder).resolve()


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not gpu_present():
        pytest.skip("this machine has no GPU")
    return request.param
