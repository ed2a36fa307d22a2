"""The GEMM as its users get it: installed, compiled by plain nvcc, and run."""

import resource
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
HOPPER = ["-std=c++20", "-gencode", "arch=compute_90a,code=sm_90a"]

PROGRAM = """
#include "tessera/tile/gemm.cuh"
using namespace tessera::tile;
template <class T> TensorView<T, RowMajor> m;
struct Silent {{ __device__ void operator()(float) const {{}} }};
int main() {{ return !{call}; }}
"""

HALVES = "(m<bf16>, m<bf16>, m<bf16>)"
BAD_CALLS = {
    "needs fewer .stages to fit shared memory": "gemm<GemmConfig{.kernel = GemmKernel::hopper, .stages = 9}>" + HALVES,
    "a Hopper .tile has 64 or 128": "gemm<GemmConfig{.kernel = GemmKernel::hopper, .tile = {100, 7}}>" + HALVES,
    "too large for the registers": "gemm<GemmConfig{.kernel = GemmKernel::sm80, .tile = {256, 256}}>" + HALVES,
    "need the .kernel": "gemm<GemmConfig{.stages = 3}>" + HALVES,
    "cannot multiply these types": "gemm<GemmConfig{.kernel = GemmKernel::wmma}>" + HALVES,
    "a column-major B": "gemm<GemmConfig{.kernel = GemmKernel::hopper}>(m<int8_t>, m<int8_t>, m<int>)",
    "sums are float or double": "gemm<GemmConfig{}, int>" + HALVES,
    "need a complex D": "gemm(m<Complex<float>>, m<Complex<float>>, m<float>)",
    "cannot be const": "gemm(m<float>, m<float>, m<const float>)",
    "returns a value": "gemm(m<float>, m<float>, m<float>, {}, Chain{Relu{}, Silent{}})",
}


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def cpu_seconds(*command):
    """Unlike the time on the clock, it hardly depends on what else the machine is doing."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    run(*command)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


@pytest.fixture(scope="module")
def cuda_build(build_dir):
    if not (build_dir / "first_gemm").is_file():
        pytest.skip("this build has no CUDA")
    return build_dir


@pytest.fixture(scope="module")
def nvcc(build_dir, tmp_path_factory):
    prefix = tmp_path_factory.mktemp("installed")
    run("cmake", "--install", build_dir, "--prefix", prefix, "--component", "cpp")
    return [run(ROOT / "scripts/find-nvcc").strip(), *HOPPER, f"-I{prefix}/include"]


@pytest.mark.acceptance
def test_first_example_compiles_within_five_empty_programs(nvcc, tmp_path):
    empty = tmp_path / "empty.cu"
    empty.write_text("int main() {}\n")
    sources = [empty, ROOT / "examples/tile/first_gemm.cu"]
    rounds = [[cpu_seconds(*nvcc, source, "-o", tmp_path / "program") for source in sources] for _ in range(3)]
    baseline, example = map(min, zip(*rounds, strict=True))
    print(f"{example:.2f} s against {baseline:.2f} s: {example / baseline:.2f} times")
    assert example <= 5 * baseline


@pytest.mark.acceptance
@pytest.mark.parametrize("advice", BAD_CALLS)
def test_bad_configuration_gives_one_readable_error(nvcc, tmp_path, advice):
    source = tmp_path / "bad.cu"
    source.write_text(PROGRAM.format(call=BAD_CALLS[advice]))
    result = subprocess.run([*nvcc, "-c", source], cwd=tmp_path, capture_output=True, text=True, check=False)
    (error,) = (line for line in result.stderr.splitlines() if ": error" in line)
    assert 'static assertion failed with "GEMM: ' in error
    assert advice in error
    assert len(result.stderr.splitlines()) <= 12


@pytest.mark.acceptance
@pytest.mark.parametrize("target", ["sm90", "sm89", "sm80", "sm75"])
def test_every_type_and_layout(cuda_build, target):
    program = f"tile_gemm_{target}_test"
    run("cmake", "--build", cuda_build, "--target", program)
    if "[  PASSED  ] 0 tests" in run(cuda_build / program):
        pytest.skip("built, but this machine has no GPU to run it")


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("example", ["first_gemm", "custom_epilogue", "custom_kernel"])
def test_example_checks_its_own_result(cuda_build, device, example):
    run(cuda_build / example)
