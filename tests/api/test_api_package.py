"""The C++ library as its users meet it: its headers, its examples, its installed package and its manual."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = sorted(source.stem for source in (ROOT / "examples/cpp").glob("*.cpp"))
EXPECTED = {
    "batch": ["The capital of Italy is Rome", "solar system is Jupiter"],
    "chat": ["Paris", '"content":"Rome"'],
    "decoder": ["slot 0: t", "slot 1: t"],
    "engine": ["Streamed: 5, 6, 7,", "Awaited: Paris", "The callback saw 8 events"],
}
TWO_RANKS = """
#include <tessera/tessera.h>
#include <iostream>
int main(int, char** argv) {
  tessera::LLM llm(argv[1], {.device = "cpu", .max_context = 256, .pp = 2});
  std::cout << llm.engine().config().num_layers << " layers "
            << llm.submit(R"({"prompt": "The capital of France is", "max_tokens": 1, "temperature": 0})").response();
}
"""


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def check_example(folder, name):
    output = run(folder / f"{name}_example", MODEL)
    for text in EXPECTED[name]:
        assert text in output


@pytest.mark.hub
@pytest.mark.parametrize("name", EXAMPLES)
def test_each_example_answers_sensibly(build_dir, name):
    check_example(build_dir, name)


@pytest.mark.hub
@pytest.mark.acceptance
def test_a_separate_project_builds_against_the_installed_package(build_dir, tmp_path, monkeypatch):
    run("cmake", "--install", build_dir, "--prefix", tmp_path / "first")
    prefix = (tmp_path / "first").rename(tmp_path / "moved here")
    assert run(prefix / "bin/tessera", "--version")
    project = shutil.copytree(ROOT / "examples/cpp", tmp_path / "project")
    (project / "tile_user.cc").write_text("#include <tessera/tile/layout/layouts.h>\nint main() {}\n")
    (project / "two_ranks.cc").write_text(TWO_RANKS)
    with (project / "CMakeLists.txt").open("a") as build_file:
        build_file.write("add_executable(tile_user tile_user.cc)\ntarget_link_libraries(tile_user tessera::tile)\n")
        build_file.write("add_executable(ranks two_ranks.cc)\ntarget_link_libraries(ranks tessera::tessera)\n")
        build_file.write("add_library(plugin SHARED chat.cpp)\ntarget_link_libraries(plugin tessera::tessera)\n")
    run("cmake", "-GNinja", "-S", project, "-B", project / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    commands = run("cmake", "--build", project / "build", "--verbose")
    assert str(ROOT) not in commands
    assert set(re.findall(r" -l(\w+)", commands)) == {"pthread", "dl", "rt"}
    for name in EXAMPLES:
        check_example(project / "build", name)
    monkeypatch.setenv("PATH", str(prefix / "bin"), prepend=":")
    assert re.match('30 layers .*"text":" Paris"', run(project / "build/ranks", MODEL))


def test_public_headers_include_only_each_other_and_the_standard_library():
    headers = [header for header in (ROOT / "include/tessera").glob("*.h") if header.name != "cuda.h"]
    assert len(headers) > 10
    for header in headers:
        for name in re.findall(r"^#include [<\"](.*)[>\"]", header.read_text(), re.MULTILINE):
            is_ours = name != "tessera/cuda.h" and (ROOT / "include" / name).is_file()
            assert is_ours or re.fullmatch("[a-z_]+", name), f"{header.name} includes {name}"


def test_every_row_of_the_mapping_names_tests_that_exist():
    known = set()
    for source in (ROOT / "tests").rglob("*"):
        if source.suffix in {".cpp", ".cu"}:
            known |= set(map(".".join, re.findall(r"^\w*TEST\w*\((\w+),\s+(\w+)\)", source.read_text(), re.MULTILINE)))
        elif source.suffix == ".py":
            known |= set(re.findall(r"^def (test_\w+)", source.read_text(), re.MULTILINE))
    lines = (ROOT / "docs/from-tensorrt-llm.md").read_text().splitlines()
    rows = [line for line in lines if line.startswith("|") and not line.startswith(("|---", "| TensorRT-LLM |"))]
    assert len(rows) > 50
    for row in rows:
        names = set(re.findall("`([^`]+)`", row.split("|")[-2]))
        assert names and names <= known, row
