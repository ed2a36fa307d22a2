"""`tessera quantize` and `tessera perplexity`."""

import json
import math
import os
import resource
import shutil
import signal
import subprocess
import time

import pytest
import torch
from quantization_packing import dequantize_written
from quantization_support import logprobs_of, open_model, projections, read_tensors, rms, watch_cache, write_variant
from safetensors import safe_open
from safetensors.torch import save_file
from tokenizers import Tokenizer, processors

LAYER = "model.layers.{}."


def windows_of(folder, text):
    return torch.tensor(Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text.read_text()).ids).view(-1, 128)


def inputs_of(model, modules, windows):
    seen = {}
    for name in modules:
        hook = lambda _, inputs, name=name: seen.update({name: inputs[0].flatten(0, 1)})  # noqa: E731
        model.get_submodule(name).register_forward_pre_hook(hook)
    logprobs_of(model, windows)
    return seen


@pytest.fixture
def quantize(program, text, tmp_path):
    def run(source, mode, method, *flags):
        out = tmp_path / f"out-{len(list(tmp_path.iterdir()))}"
        flags += ("--group-size", "64") if mode.startswith("w4") else ()
        if method != "rtn" or "--kv-scales" in flags:
            flags += ("--calibration", text, "--context", "128")
        assert program("quantize", source, out, "--to", mode, "--method", method, "--threads", "2", *flags).stdout == ""
        return out

    return run


@pytest.mark.parametrize("mode", ["fp8", "int8", "w8a16", "w4a16", "w4a8"])
def test_round_to_nearest_writes_what_loading_would_make(mode, program, plain, quantize):
    flags = ["--group-size", "64"] if mode.startswith("w4") else []
    assert program.logprobs(quantize(plain(), mode, "rtn")).equal(program.logprobs(plain(), "--quantize", mode, *flags))


@pytest.mark.parametrize(("mode", "method"), [("int8", "smoothquant"), ("w4a16", "awq"), ("w4a16", "gptq")])
def test_calibration_beats_round_to_nearest(mode, method, program, plain, quantize):
    source = plain(dtype=torch.bfloat16, outliers=16.0)
    truth = logprobs_of(open_model(source))
    nearest, calibrated = (rms(program.logprobs(quantize(source, mode, each)) - truth) for each in ("rtn", method))
    assert calibrated < 0.9 * nearest


@pytest.mark.parametrize("family", ["llama", "gemma2", "phi3", "mixtral", "gpt_neox", "gptj"])
def test_smoothing_leaves_what_each_family_computes(family, program, plain, quantize):
    """A factor that something fails to take back costs far more than 8 bits do."""
    source = plain(family, outliers=4.0)
    smoothed = quantize(source, "int8", "smoothquant")
    before, after = read_tensors(source), read_tensors(smoothed)
    norm = next(name for name in before if name.endswith((".0.input_layernorm.weight", ".0.ln_1.weight")))
    assert (after[norm] / before[norm]).std() > 0.05
    truth = logprobs_of(open_model(source))
    nearest = (program.logprobs(source, "--quantize", "w8a16") - truth).abs().median()
    assert (program.logprobs(smoothed, "--quantize", "w8a16") - truth).abs().median() < 2 * nearest


def test_gptq_chooses_the_codes_of_its_paper_in_float64(plain, quantize, text):
    written = read_tensors(quantize(plain(), "w4a16", "gptq"))
    model = open_model(plain())
    # The second layer is calibrated on what the first computes once it is rounded.
    for module in projections(model.state_dict()):
        if module.startswith(LAYER.format(0)):
            model.get_submodule(module).weight.data = dequantize_written(written, module, 4)[0]
    module = LAYER.format(1) + "mlp.down_proj"
    inputs = inputs_of(model, [module], windows_of(plain(), text))[module].double()
    ours, scales, zeros = dequantize_written(written, module, 4)

    hessian = inputs.T @ inputs
    order = hessian.diag().argsort(descending=True)
    hessian = hessian[order][:, order] + 0.01 * hessian.diag().mean() * torch.eye(len(order))
    factor = torch.linalg.cholesky(hessian.inverse(), upper=True)
    weight = model.get_submodule(module).weight.data.double()[:, order]
    for i, column in enumerate(order):
        scale, zero = scales[:, column], zeros[:, column]
        rounded = (((weight[:, i] / scale).round() + zero).clamp(0, 15) - zero) * scale
        weight[:, i:] -= torch.outer((weight[:, i] - rounded) / factor[i, i], factor[i, i:])
    # One near tie changes the rest of its row.
    assert ((weight - ours[:, order]).abs().amax(1) < 1e-6).float().mean() > 0.9


@pytest.mark.parametrize("method", ["rtn", "smoothquant"])
def test_static_scales_fit_the_largest_values_that_calibration_saw(method, plain, quantize, text):
    source = plain("qwen3")
    written = read_tensors(quantize(source, "fp8", method, "--static-inputs", "--kv-scales"))
    model, largest = open_model(source), {}
    modules = projections(model.state_dict())
    # Rounded weights would change the inputs, so take the factors from the written ones and apply them to the plain.
    factors = {}
    for module in modules:
        weight, rounded = model.get_submodule(module).weight.data, dequantize_written(written, module, 8)[0]
        rows = slice(None) if not module.endswith(("v_proj", "up_proj")) else slice(0)
        factors[module] = ((rounded * weight)[rows].sum(0) / weight[rows].square().sum(0)).nan_to_num(0)

    def note(layer, keys, values):
        largest[LAYER.format(layer) + "self_attn.k_scale"] = keys.abs().max()
        return keys, values

    inputs = inputs_of(watch_cache(model, note), [*modules], windows_of(source, text))
    for module in modules:
        if factors[module].all():
            largest[f"{module}.input_scale"] = (inputs[module] / factors[module]).abs().max()
        if module.endswith("v_proj"):
            shared = factors[module.replace("v_proj", "o_proj")].view(2, 2, 64)[:, 0].flatten()
            largest[module.replace("v_proj", "v_scale")] = (
                (model.get_submodule(module)(inputs[module]) / shared).abs().max()
            )
    assert len(largest) == 14
    for name, value in largest.items():
        assert written[name].item() * 448 == pytest.approx(value.item(), rel=0.02), name


def test_the_output_has_the_other_files_and_the_plain_tensors(plain, quantize, tmp_path):
    source = shutil.copytree(plain(), tmp_path / "source")
    (source / "LICENSE").write_text("terms")
    (source / "pytorch_model.bin").write_text("other weights")
    out = quantize(source, "w4a16", "rtn")
    assert {path.name for path in source.iterdir()} ^ {path.name for path in out.iterdir()} == {"pytorch_model.bin"}
    config = json.loads((out / "config.json").read_text())
    assert config.pop("quantization_config")["ignore"] == ["lm_head"]
    assert config == json.loads((source / "config.json").read_text())
    assert read_tensors(out)["lm_head.weight"].equal(read_tensors(source)["lm_head.weight"])


@pytest.mark.acceptance
def test_a_large_output_is_sharded(program, plain, quantize, tmp_path):
    rows = 1 << 22
    tensors = read_tensors(plain()) | {"model.embed_tokens.weight": torch.zeros(rows, 128)}
    tensors["lm_head.weight"] = torch.zeros(rows, 128, dtype=torch.bfloat16)
    source = write_variant(plain(), tmp_path / "large", {}, vocab_size=rows)
    save_file(tensors, source / "model.safetensors")
    out = quantize(source, "int8", "rtn")
    index = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    files = sorted(set(index.values()))
    assert files == ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
    assert index == {name: file for file in files for name in safe_open(out / file, "pt").offset_keys()}
    assert index.keys() == read_tensors(quantize(plain(), "int8", "rtn")).keys()


def test_nothing_is_overwritten(program, plain, tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "file").write_text("kept")
    (tmp_path / "link").symlink_to("nowhere")
    for out in (tmp_path / "folder", f"{tmp_path}/folder/", tmp_path / "file", tmp_path / "link", plain()):
        assert "already exists" in program.error("quantize", plain(), out, "--to", "fp8")
    assert len(list(tmp_path.rglob("*"))) == 3 and (tmp_path / "file").read_text() == "kept"


def test_a_full_disk_leaves_nothing(tessera, plain, tmp_path):
    command = [tessera, "quantize", plain(), tmp_path / "out", "--to", "fp8"]
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))  # noqa: E731
    result = subprocess.run(command, capture_output=True, text=True, preexec_fn=limit, timeout=120)
    assert result.returncode == 1 and "cannot write" in result.stderr
    assert list(tmp_path.iterdir()) == []


def test_a_killed_run_leaves_nothing_that_looks_whole(tessera, program, plain, tmp_path):
    os.mkfifo(tmp_path / "text")
    flags = ["--to", "fp8", "--method", "gptq", "--calibration", tmp_path / "text"]
    # Nothing writes to the pipe, so the program waits there with its work begun.
    with subprocess.Popen([tessera, "quantize", plain(), tmp_path / "out", *flags]) as process:
        while process.poll() is None and not list(tmp_path.glob("out*")):
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert not (tmp_path / "out").exists() and not list(tmp_path.rglob("config.json"))
    program("quantize", plain(), tmp_path / "out", "--to", "fp8")


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--to int4", "int4"),
        ("--to int8 --group-size 128", "no groups"),
        ("--to w4a16 --group-size 48", "multiple of 32"),
        ("--to fp8 --method magic", "magic"),
        ("--to w4a16 --method gptq", "Add --calibration"),
        ("--to fp8 --kv-scales", "Add --calibration"),
        ("--to fp8 --calibration text", "no effect"),
        ("--to w4a16 --method smoothquant --calibration text", "round their inputs"),
        ("--to int8 --method awq --calibration text", "use smoothquant"),
    ],
)
def test_contradictory_options_are_a_bad_command_line(flags, complaint, program, tmp_path):
    assert complaint in program.error("quantize", "missing", tmp_path / "out", *flags.split(), status=2)


def test_what_cannot_be_written_is_refused_and_leaves_nothing(program, plain, quantize, tmp_path):
    quantized = quantize(plain(), "fp8", "rtn")
    (tmp_path / "empty").write_text("")
    for source, flags, complaint in [
        (plain(), ["w4a16"], "320 inputs"),
        (plain("gpt2"), ["fp8"], "Use --quantize"),
        (quantized, ["fp8"], "already quantized"),
        (plain(), ["fp8", "--method", "gptq", "--calibration", tmp_path / "empty"], "too little text"),
    ]:
        assert complaint in program.error("quantize", source, tmp_path / "refused", "--to", *flags)
    assert not list(tmp_path.glob("refused*"))


@pytest.mark.parametrize("opening", [[], [7]])
def test_perplexity_is_that_of_transformers(opening, device, program, plain, text, tmp_path):
    folder = shutil.copytree(plain(), tmp_path / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    ids = tokenizer.encode(text.read_text()).ids
    if opening:
        tokenizer.post_processor = processors.TemplateProcessing("B $A", special_tokens=[("B", opening[0])])
        tokenizer.save(str(folder / "tokenizer.json"))
    model, step = open_model(folder), 100 - len(opening)
    windows = [torch.tensor([opening + ids[first : first + step]]) for first in range(0, len(ids), step)]
    truth = torch.cat([logprobs_of(model, window)[0] for window in windows])
    flags = ["--context", "100", "--json", "--device", device, "--kv-tokens", "4096"]
    ours = json.loads(program("perplexity", folder, text, *flags).stdout)
    assert ours["tokens"] == len(truth)
    assert ours["perplexity"] == pytest.approx(math.exp(-truth.mean()), rel=1e-5 if device == "cpu" else 5e-3)


def test_perplexity_reads_a_windows_file_as_a_clean_one(program, plain, tmp_path):
    (tmp_path / "clean").write_bytes(b"one line\n\nand another\n")
    (tmp_path / "windows").write_bytes(b"\xef\xbb\xbfone line\r\n\r\nand another\r\n")
    clean, windows = (
        program("perplexity", plain(), tmp_path / name, "--device", "cpu").stdout for name in ("clean", "windows")
    )
    assert clean == windows and "over 21 tokens" in clean


def test_perplexity_refuses_what_it_cannot_score(program, plain, text, tmp_path):
    (tmp_path / "binary").write_bytes(b"ab\xff")
    (tmp_path / "short").write_bytes(b"a")
    assert "the model allows 256" in program.error("perplexity", plain(), text, "--context", "257")
    for name, complaint in [("binary", "UTF-8"), ("short", "too little text"), ("missing", "missing")]:
        assert complaint in program.error("perplexity", plain(), tmp_path / name)
