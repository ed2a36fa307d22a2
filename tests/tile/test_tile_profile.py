"""tile-profile, where the build has it: configure with TESSERA_CUDA and TESSERA_TILE_TOOLS."""

import csv
import re
import subprocess
from pathlib import Path

import pytest

TABLE = Path(__file__).resolve().parents[2] / "src/cuda/gemm_costs_table.h"
SWEEP_HEADER = "mode,weight,rows,tile_rows,tile_columns,multicast,splits,sms,clusters,bytes_per_us,planned,us,verdict"

on_gpu = pytest.mark.parametrize("device", ["cuda"], indirect=True)


@pytest.fixture
def profile(build_dir):
    program = build_dir / "tile-profile"
    if not program.exists():
        pytest.skip("built without TESSERA_TILE_TOOLS")

    def run(*words, status=0):
        done = subprocess.run([program, *words], capture_output=True, text=True)
        assert done.returncode == status, done.stderr + done.stdout
        return done.stderr if status else list(csv.DictReader(done.stdout.splitlines()))

    return run


def test_filters_combine_and_ignore_case(profile):
    assert [row["kernel"] for row in profile("list", "--name=HOPPER*", "--type", "bf16,int8")] == [
        "hopper_bf16",
        "hopper_int8",
    ]
    names = [row["kernel"] for row in profile("list")]
    assert len(set(names)) == len(names) > 20


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("walk", "no command"),
        ("list --size 8", "does not take"),
        ("list --type bf16,fp9", "fp9"),
        ("list --name simt* --type int8", "both"),
        ("run --size", "needs a value"),
        ("run --size 0", "--size needs a whole number"),
        ("run --k 64:8:8", "range's end"),
        ("run --m 1:9:*1", "range's step"),
        ("run --m 1:2000000000:1", "over 10,000"),
        ("run --m 1:9000:1 --n 1:9000:1", "over a million"),
        ("run --layouts tn", "rr, rc, cr and cc"),
        ("sweep --weights 4096", "6144x4096"),
        ("sweep --modes int3", "no mode"),
        ("fit --table x", "no timings"),
    ],
)
def test_a_bad_command_line_gets_one_error(profile, words, said):
    error = profile(*words.split(), status=2)
    assert said in error and error.startswith("error: ") and error.count("\n") == 1


def write_sweep(path, split_us):
    """A chip on which splitting a small product costs `split_us`, as a spreadsheet would save it."""
    lines = [
        f"bf16,{outputs}x4096,8,16,64,1,{splits},132,{132 // splits},3350000,false,{5 + split_us * (splits > 1)},right"
        for outputs in (256, 512, 1024)
        for splits in (1, 2, 4)
    ]
    path.write_bytes("\r\n".join(["\ufeff" + SWEEP_HEADER, "", *lines, ""]).encode())
    return path


def test_the_checked_in_table_is_what_a_fit_of_no_steps_writes(profile, tmp_path):
    profile("fit", write_sweep(tmp_path / "sweep.csv", 1), "--table", tmp_path / "table.h", "--steps", "0")
    assert (tmp_path / "table.h").read_text() == TABLE.read_text()


def test_a_fit_learns_the_chip_and_keeps_what_the_sweep_cannot_see(profile, tmp_path):
    before, after = profile("fit", write_sweep(tmp_path / "sweep.csv", 20), "--table", tmp_path / "table.h")
    assert (float(before["mean_regret"]), float(after["worst_regret"])) == (5, 1)
    for name in ("early_bytes", "multicast_factor", "w4a16_multiplies"):
        assert re.search(rf"\.{name} = .*", TABLE.read_text())[0] in (tmp_path / "table.h").read_text()


def test_a_fit_refuses_a_broken_sweep_and_keeps_the_table(profile, tmp_path):
    sweep, table = write_sweep(tmp_path / "sweep.csv", 1), tmp_path / "table.h"
    assert "overwrite" in profile("fit", sweep, "--table", sweep, status=2)
    table.write_text("old")
    sweep.write_text(sweep.read_text().replace("right", "wrong"))
    assert "line 3" in profile("fit", sweep, "--table", table, status=2)
    assert table.read_text() == "old"


@on_gpu
def test_every_kernel_is_right_on_ragged_shapes(profile, device):
    rows = profile("run", "--m=200", "--n=136", "--k=1024,333", "--splits=1,3p", "--beta=2", "--rounds=0")
    ran = {row["kernel"] for row in rows if row["verdict"] == "right"}
    assert ran >= {row["kernel"] for row in profile("list", "--name", "sm80*,simt*,wmma*")}


@on_gpu
def test_results_that_leave_during_the_next_tile_are_right(profile, device):
    rows = profile("run", "--name=hopper*", "--m=4096", "--n=4096", "--k=640,4096", "--rounds=0")
    assert {row["verdict"] for row in rows} == {"right"}


@on_gpu
def test_integer_sums_that_wrap_are_right(profile, device):
    rows = profile("run", "--name=sm80_uint8", "--m=8", "--n=8", "--k=200000", "--rounds=0")
    assert [row["verdict"] for row in rows] == ["right"]


@on_gpu
def test_a_run_times_cublas_beside_each_shape(profile, device):
    rows = profile("run", "--name=sm80_bf16", "--size=256:1024:*4", "--layouts=rr,cc", "--milliseconds=1")
    assert [(row["m"], row["layouts"]) for row in rows] == [(m, o) for m in ("256", "1024") for o in ("rr", "cc")]
    for row in rows:
        assert float(row["ratio"]) == pytest.approx(float(row["cublas_us"]) / float(row["us"]), rel=0.01)


@on_gpu
def test_a_fit_reads_what_a_sweep_writes(profile, device, tmp_path):
    rows = profile("sweep", "--modes=bf16", "--rows=8", "--weights=4096x4096")
    assert [row["planned"] for row in rows].count("true") == 1
    (tmp_path / "sweep.csv").write_text("\n".join(",".join(row.values()) for row in rows))
    assert profile("fit", tmp_path / "sweep.csv", "--table", tmp_path / "table.h")[1]["products"] == "1"
