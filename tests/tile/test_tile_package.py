"""`tile` installs without the engine, and another project finds it."""

import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]

PROJECT = """
cmake_minimum_required(VERSION 3.25)
project(user LANGUAGES CXX)
find_package(tessera-tile 0.1 REQUIRED)
add_executable(user user.cpp)
target_link_libraries(user PRIVATE tessera::tile)
"""

PROGRAM = """
#include <cstdio>

#include "tessera/tile/tensors.h"
#include "tessera/tile/utilities.h"

int main() {
  using namespace tessera::tile;
  HostTensor<int4_t, ColumnMajor> matrix({3, 4});
  fill(matrix.view(), Sequential{});
  std::printf("%g", sum(matrix.view()));
}
"""


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    run("cmake", "-S", ROOT / "tile", "-B", folder / "tile")
    run("cmake", "--install", folder / "tile", "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved prefix")


def test_a_project_builds_against_tile_installed_alone(prefix, tmp_path):
    for header in (prefix / "include").rglob("*.*"):
        for line in header.read_text().splitlines():
            if line.startswith('#include "'):
                assert (prefix / "include" / line.split('"')[1]).is_file(), f"{header.name}: {line}"

    (tmp_path / "CMakeLists.txt").write_text(PROJECT)
    (tmp_path / "user.cpp").write_text(PROGRAM)
    run("cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path / "build")
    assert run(tmp_path / "build" / "user") == str(sum(min(value, 7) for value in range(12)))


@pytest.mark.acceptance
def test_a_cuda_project_needs_only_the_target(prefix, tmp_path):
    nvcc = run(ROOT / "scripts/find-nvcc").strip()
    flags = [f"-DCMAKE_PREFIX_PATH={prefix}", f"-DCMAKE_CUDA_COMPILER={nvcc}"]
    run("cmake", "-S", ROOT / "examples/tile", "-B", tmp_path, *flags)
    run("cmake", "--build", tmp_path, "--target", "first_gemm")
    assert (tmp_path / "first_gemm").is_file()
