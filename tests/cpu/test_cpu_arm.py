"""The portable path, built for 64-bit Arm by Debian's cross compiler and run in an emulator."""

import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
GTEST = Path("/usr/src/googletest/googletest")
COMPILER = "aarch64-linux-gnu-g++"
FLAGS = ["-std=c++20", "-Wall", "-Wextra", "-Wno-missing-field-initializers", "-Werror", "-ffp-contract=off"]


@pytest.mark.acceptance
def test_the_portable_path_builds_for_arm_and_passes_its_tests_there(tmp_path):
    flags = [*FLAGS, "-DFMT_HEADER_ONLY", "-ffunction-sections", f"-I{ROOT}/src", f"-I{ROOT}/include", f"-I{GTEST}"]
    back_end = sorted((ROOT / "src/cpu").glob("*.cpp"))
    support = [ROOT / f"src/base/{name}.cpp" for name in ("dtype", "format", "stream", "workspace")]
    support += [ROOT / f"tests/cpu/{name}_test.cpp" for name in ("conversion", "invariance")]
    support += [GTEST / "src/gtest-all.cc", GTEST / "src/gtest_main.cc"]
    subprocess.run([COMPILER, *flags, "-O2", "-c", *back_end], cwd=tmp_path, check=True)
    subprocess.run([COMPILER, *flags, "-O0", "-c", *support], cwd=tmp_path, check=True)
    program = tmp_path / "tests"
    subprocess.run([COMPILER, "-static", "-Wl,--gc-sections", *tmp_path.glob("*.o"), "-o", program], check=True)

    chosen = "--gtest_filter=*Conversion*/portable_*:*CacheHit*/portable_bf16:*CacheHit*/portable_w4a16"
    result = subprocess.run(["qemu-aarch64", program, chosen], capture_output=True, text=True)
    assert result.returncode == 0 and "[  PASSED  ] 6 tests" in result.stdout, result.stdout + result.stderr
