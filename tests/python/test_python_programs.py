"""The examples and the benchmark run, and so does the package once pip has installed it somewhere else."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = ROOT / "examples/python"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PRINTED = {
    "chat_stream.py": "Paris",
    "concurrent_chats.py": "Tokyo",
    "generate.py": "Paris",
    "score.py": "Likeliest: The sun rises in the east.",
}


def output_of(*command, **options):
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


@pytest.mark.hub
@pytest.mark.parametrize("name", sorted(path.name for path in EXAMPLES.glob("*.py")))
def test_an_example_prints_its_answer(name, python_environment):
    assert PRINTED[name] in output_of(sys.executable, EXAMPLES / name, env=python_environment, timeout=300)


def test_the_benchmark_prints_a_ratio(letters, build_dir):
    flags = ["--build", build_dir, "--model", letters, "--device=cpu", "--load=2,8,4", "--rounds=1"]
    row = output_of(sys.executable, ROOT / "bench/python_throughput.py", *flags, timeout=300).splitlines()[-1]
    _, load, program, python, ratio, _ = row.split("|")
    assert load.strip() == "2, 8, 4"
    assert float(ratio) == pytest.approx(float(python) / float(program), abs=0.01)


@pytest.mark.hub
@pytest.mark.acceptance
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_pip_installs_it_in_a_clean_environment(source, tmp_path):
    """`git` installs the last commit, not the working tree."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    # So that ccache can use the objects of the checkout's own build. pip clones into TMPDIR.
    environment |= {"CCACHE_BASEDIR": str(ROOT if source == "wheel" else tmp_path), "TMPDIR": str(tmp_path)}
    environment.setdefault("CXX", "c++")
    outside = {"cwd": tmp_path, "env": environment}
    output_of(sys.executable, "-m", "venv", "clean", **outside)
    programs = tmp_path / "clean/bin"
    target = f"git+file://{ROOT}"
    if source == "wheel":
        output_of(programs / "pip", "wheel", "--no-deps", "--wheel-dir=.", ROOT, **outside)
        [target] = tmp_path.glob("tessera-*.whl")
    output_of(programs / "pip", "install", target, **outside)

    assert "Paris" in output_of(programs / "python", EXAMPLES / "generate.py", **outside)
    question = ["--temperature=0", "--max-tokens=12", "What is the capital of France?"]
    assert "Paris" in output_of(programs / "tessera", "run", SMOL, *question, **outside)
    files = output_of(programs / "pip", "show", "--files", "tessera", **outside)
    for name in ("tessera/py.typed", "tessera/_native.pyi", "licenses/LICENSE", "licenses/nanobind", "xgrammar/NOTICE"):
        assert name in files
