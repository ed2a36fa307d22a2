"""Every maker's checkpoints, and --quantize, against transformers with the weights that their codes stand for."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import pytest
import torch
from quantization_packing import as_awq, as_bytes, as_gptq, as_packed, round_weight
from quantization_support import (
    assert_agrees,
    inputs_on,
    logprobs_of,
    open_model,
    projections,
    read_tensors,
    rms,
    round_inputs,
    round_symmetric,
    watch_cache,
    write_variant,
)

HALF = torch.float16
UP = "model.layers.0.mlp.up_proj"


@dataclass
class Format:
    settings: dict
    kind: str
    store: Callable
    rounding: dict = field(default_factory=dict)
    inputs: str | None = None
    input_scale: str | None = None  # the name of a static one
    skipped: str = "^$"
    flags: tuple = ()
    family: str = "llama"


def compressed(packing, weights, inputs=None, ignore=(), **more):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    settings = {"config_groups": {"group_0": group}, "format": f"{packing}-quantized", "ignore": ["lm_head", *ignore]}
    return {"quant_method": "compressed-tensors", **settings, **more}


def numbers(kind, strategy, **more):
    return {"type": "float" if kind == "fp8" else "int", "num_bits": int(kind[-1]), "strategy": strategy, **more}


def gptq(bits, group, version=1, sym=True, desc_act=False, skipped="^$", **more):
    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": sym, "desc_act": desc_act, **more}
    settings |= {"checkpoint_format": "gptq_v2"} if version == 2 else {}
    rounding = {"group": max(group, 0), "symmetric": sym, "shuffled": desc_act, "dtype": HALF}
    return Format(settings, f"int{bits}", partial(as_gptq, version=version), rounding, skipped=skipped)


AWQ = Format(
    {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM", "zero_point": True},
    "int4",
    as_awq,
    {"group": 64, "symmetric": False, "dtype": HALF},
)
AWQ_128 = replace(AWQ, settings=AWQ.settings | {"group_size": 128}, rounding=AWQ.rounding | {"group": 128})
BLOCK_FP8 = Format(
    {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "fp8",
    partial(as_bytes, scale_name="weight_scale_inv"),
    {"rows": 128, "group": 128},
    "fp8",
)
STATIC_FP8 = Format({}, "fp8", as_bytes, {"rows": 0}, "fp8", "input_scale")
PER_TOKEN = {kind: numbers(kind, "token", dynamic=True) for kind in ("fp8", "int8")}
FORMATS = {
    "compressed-fp8-static": replace(
        STATIC_FP8, settings=compressed("float", numbers("fp8", "tensor"), numbers("fp8", "tensor"))
    ),
    "compressed-fp8-skips": Format(
        compressed(
            "float", numbers("fp8", "channel"), PER_TOKEN["fp8"], [r"re:.*\.1\.mlp", "model.layers.0.self_attn.o_proj"]
        ),
        "fp8",
        as_bytes,
        {"dtype": torch.bfloat16},
        "fp8",
        skipped=r"1\.mlp|0\.self_attn\.o",
    ),
    "compressed-fp8-block": replace(
        BLOCK_FP8,
        store=as_bytes,
        settings=compressed("float", numbers("fp8", "block", block_structure=[128, 128]), PER_TOKEN["fp8"]),
    ),
    "compressed-int8": Format(
        compressed("int", numbers("int8", "channel"), PER_TOKEN["int8"]), "int8", as_bytes, {}, "int8"
    ),
    "compressed-int8-static": Format(
        compressed("int", numbers("int8", "channel"), numbers("int8", "tensor")),
        "int8",
        as_bytes,
        {},
        "int8",
        "input_scale",
    ),
    "compressed-w8a16-zeros": Format(
        compressed("pack", numbers("int8", "group", group_size=32, symmetric=False)),
        "int8",
        as_packed,
        {"group": 32, "symmetric": False},
    ),
    "compressed-w4a16-act-order": Format(
        compressed("pack", numbers("int4", "group", group_size=64, symmetric=False, actorder="group")),
        "int4",
        as_packed,
        {"group": 64, "symmetric": False, "shuffled": True},
    ),
    "compressed-w4a8": Format(
        compressed("int", numbers("int4", "group", group_size=128), PER_TOKEN["fp8"]),
        "int4",
        as_bytes,
        {"group": 128},
        "fp8",
    ),
    "awq-skips": replace(
        AWQ,
        settings=AWQ.settings | {"modules_to_not_convert": ["down_proj", "layers.1.self_attn"]},
        skipped=r"down_proj|1\.self_attn",
    ),
    "awq-short-group": AWQ_128,
    "awq-as-w4a8": replace(AWQ_128, inputs="fp8", flags=("--quantize", "w4a8")),
    "awq-interleaved": replace(AWQ, family="gpt_neox"),
    "awq-experts": replace(AWQ, settings=AWQ.settings | {"modules_to_not_convert": ["gate"]}, family="mixtral"),
    "gptq": gptq(4, 128),
    "gptq-v2": gptq(4, 128, version=2),
    "gptq-zeros-act-order": gptq(4, 128, sym=False, desc_act=True),
    "gptq-v2-zeros": gptq(4, 32, version=2, sym=False, dynamic={r"-:.*\.0\..*down": {}}, skipped=r"0\.mlp\.down"),
    "gptq-8-bits": gptq(8, -1, modules_in_block_to_quantize=[["mlp.gate_proj", "mlp.up_proj"]], skipped="attn|down"),
    "gptq-8-bits-act-order": gptq(8, 64, sym=False, desc_act=True),
    "block-fp8": replace(
        BLOCK_FP8, settings=BLOCK_FP8.settings | {"modules_to_not_convert": ["model.layers.0.mlp.gate"]}
    ),
    "auto-fp8": replace(STATIC_FP8, settings={"quant_method": "fp8", "activation_scheme": "static"}),
    "fbgemm": Format(
        {"quant_method": "fbgemm_fp8", "modules_to_not_convert": ["model.layers.*.self_attn"]},
        "fp8",
        as_bytes,
        {},
        "fp8",
        skipped="self_attn",
    ),
    "modelopt": replace(
        STATIC_FP8, settings={"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["*1.mlp*"]}, skipped=r"1\.mlp"
    ),
}


def stored_as(format, source):
    """The checkpoint's tensors, the plain ones that they stand for, and the modules that are quantized."""
    stored, values = read_tensors(source), read_tensors(source)
    modules = [module for module in projections(values) if not re.search(format.skipped, module)]
    for module in modules:
        weight = stored.pop(f"{module}.weight")
        # With zero points, the first row's are 0, which GPTQ's first version stores by borrowing.
        weight[0] = weight[0].abs()
        rounded = round_weight(weight, format.kind, **format.rounding)
        values[f"{module}.weight"] = rounded.values
        stored |= {f"{module}.{name}": tensor for name, tensor in format.store(rounded).items()}
        if format.input_scale:
            # Keys and gates get smaller scales than the modules that they are joined with.
            largest = 3 if re.search("k_proj|gate_proj", module) else 6
            stored[f"{module}.{format.input_scale}"] = torch.tensor(largest / (448 if format.inputs == "fp8" else 127))
    return stored, values, modules


@pytest.mark.parametrize("name", FORMATS)
def test_a_checkpoint_gives_the_logits_of_its_dequantized_weights(name, device, program, plain, tmp_path):
    format = FORMATS[name]
    source = plain(format.family)
    stored, values, modules = stored_as(format, source)
    model = open_model(write_variant(source, tmp_path / "values", values))
    scales = format.input_scale and dict.fromkeys(modules, 6 / (448 if format.inputs == "fp8" else 127))
    folder = write_variant(source, tmp_path / "stored", stored, quantization_config=format.settings)
    ours = program.logprobs(folder, *format.flags, device=device)
    assert_agrees(
        ours, round_inputs(model, inputs_on(device, format.inputs), modules, scales), device, format.inputs is not None
    )


@pytest.mark.parametrize(
    ("family", "flags", "kind", "rounding", "inputs"),
    [
        ("llama", ["fp8"], "fp8", {}, "fp8"),
        ("llama", ["fp8", "--group-size", "128"], "fp8", {"group": 128}, "fp8"),
        ("llama", ["int8"], "int8", {}, "int8"),
        ("llama", ["w8a16"], "int8", {}, None),
        ("llama", ["w4a16", "--group-size", "64"], "int4", {"group": 64, "symmetric": False}, None),
        ("llama", ["w4a8"], "int4", {"group": 128, "symmetric": False}, "fp8"),
        ("mixtral", ["w4a16"], "int4", {"group": 128, "symmetric": False}, None),
        ("gpt2", ["int8"], "int8", {}, "int8"),
    ],
)
def test_quantizing_while_loading_rounds_to_the_nearest(
    family, flags, kind, rounding, inputs, device, program, plain, tmp_path
):
    source = plain(family)
    values = read_tensors(source)
    modules = projections(values)
    as_rows = (lambda weight: weight.T) if family == "gpt2" else (lambda weight: weight)
    for module in modules:
        values[f"{module}.weight"] = as_rows(round_weight(as_rows(values[f"{module}.weight"]), kind, **rounding).values)
    model = round_inputs(open_model(write_variant(source, tmp_path, values)), inputs_on(device, inputs), modules)
    assert_agrees(program.logprobs(source, "--quantize", *flags, device=device), model, device, inputs is not None)


@pytest.mark.parametrize("spelling", ["self_attn.{}_scale", "self_attn.{0}_proj.{0}_scale"])
def test_stored_kv_scales_reach_attention(spelling, device, program, plain, tmp_path):
    # So small that many keys and values saturate, which no other scale would imitate.
    scales = [{"k": 0.002, "v": 0.003}, {"k": 0.004, "v": 0.001}]
    tensors = read_tensors(plain())
    for layer, pair in enumerate(scales):
        tensors |= {f"model.layers.{layer}.{spelling.format(side)}": torch.tensor([pair[side]]) for side in pair}
    folder = write_variant(plain(), tmp_path, tensors)

    def rounded(layer, keys, values):
        return round_symmetric(keys, "fp8", scales[layer]["k"]), round_symmetric(values, "fp8", scales[layer]["v"])

    ours = program.logprobs(folder, "--kv-dtype", "fp8", device=device)
    assert rms(ours - logprobs_of(open_model(plain()))) > 0.1
    assert_agrees(ours, watch_cache(open_model(plain()), rounded), device, rounds_activations=True)


def test_an_fp8_cache_without_stored_scales_is_announced(program, plain, tmp_path):
    names = [f"model.layers.{layer}.self_attn.kv_scale" for layer in range(2)]
    scaled = write_variant(plain(), tmp_path, read_tensors(plain()) | dict.fromkeys(names, torch.tensor(0.5)))
    request = json.dumps({"prompt": [1], "max_tokens": 1})
    for folder in (plain(), scaled):
        notes = program("batch", folder, "-", "--kv-dtype", "fp8", "--device", "cpu", stdin=request).stderr
        assert ("scales" in notes.replace(str(folder), "")) == (folder != scaled)


def test_modelopt_settings_may_be_in_a_file_of_their_own(program, plain, tmp_path):
    format = FORMATS["modelopt"]
    stored = stored_as(format, plain())[0]
    inside = write_variant(plain(), tmp_path / "inside", stored, quantization_config=format.settings)
    beside = write_variant(plain(), tmp_path / "beside", stored)
    settings = {"quant_algo": "FP8", "kv_cache_quant_algo": None, "exclude_modules": ["lm_head", "model.layers.1.mlp*"]}
    (beside / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    assert program.logprobs(beside).equal(program.logprobs(inside))


def test_the_plan_and_random_weights_need_only_the_settings(program, plain, tmp_path):
    def weight_bytes(folder, *flags):
        return json.loads(program("info", folder, "--json", "--device", "cpu", *flags).stdout)["weight_bytes"]

    folder = write_variant(plain(), tmp_path, {}, quantization_config=AWQ.settings)
    (folder / "model.safetensors").unlink()
    assert weight_bytes(folder) == weight_bytes(plain(), "--quantize", "w4a16", "--group-size", "64")
    assert weight_bytes(folder) < weight_bytes(plain(), "--quantize", "int8") < weight_bytes(plain()) / 2
    for name in ("gptq-zeros-act-order", "auto-fp8"):
        write_variant(plain(), folder, {}, quantization_config=FORMATS[name].settings)
        assert program.logprobs(folder, "--random-weights").isfinite().all()


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method"),
        (AWQ.settings | {"version": "gemv"}, "gemm packing"),
        (AWQ.settings | {"group_size": 16}, "multiple of 32"),
        (AWQ.settings | {"modules_to_not_convert": ["k_proj"]}, "k_proj differently"),
        (gptq(3, 128).settings, "bits = 3"),
        (gptq(4, 128, checkpoint_format="marlin").settings, "marlin"),
        (gptq(4, 128, lm_head=True).settings, "lm_head"),
        (BLOCK_FP8.settings | {"fmt": "e5m2"}, "e5m2"),
        (BLOCK_FP8.settings | {"weight_block_size": [64, 64]}, "multiple of 128"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4"),
        (compressed("float", numbers("fp8", "channel")), "Add --quantize fp8"),
        (compressed("pack", numbers("int4", "tensor_group")), "tensor_group"),
        (compressed("pack", numbers("int4", "channel"), PER_TOKEN["int8"]), "16-bit or FP8 inputs"),
        (compressed("int", numbers("int8", "channel"), PER_TOKEN["int8"] | {"symmetric": False}), "zero points"),
        (compressed("pack", numbers("int4", "channel"), ignore=["re:("]), "cannot be used"),
        (compressed("pack", numbers("int4", "channel"), sparsity_config={"format": "sparse-24-bitmask"}), "sparse"),
        (compressed("pack", numbers("int4", "channel"), transform_config={"config_groups": {}}), "transforms"),
        (compressed("pack", numbers("int4", "channel"), kv_cache_scheme=numbers("int8", "tensor")), "kv_cache_scheme"),
    ],
)
def test_unsupported_settings_are_refused_by_name(settings, complaint, program, plain, tmp_path):
    assert complaint in program.error("info", write_variant(plain(), tmp_path, {}, quantization_config=settings))


@pytest.mark.parametrize(
    ("name", "tensor", "change", "complaint"),
    [
        ("gptq", f"{UP}.scales", None, f"lacks the tensor {UP}.scales"),
        ("gptq", f"{UP}.qweight", lambda codes: codes[1:], f"{UP}.qweight with shape [15, 320]"),
        ("gptq", f"{UP}.qweight", lambda codes: codes.float(), f'{UP}.qweight as "F32"'),
        ("gptq", f"{UP}.scales", lambda scales: scales / 0, "not a finite number"),
        ("gptq", f"{UP}.qzeros", lambda zeros: zeros + 0x11111111, "checkpoint_format"),
        ("gptq-v2-zeros", f"{UP}.g_idx", lambda groups: groups.flip(0), "reorders its inputs"),
        ("gptq-8-bits-act-order", f"{UP}.g_idx", lambda groups: groups * 1000, "64 inputs in each group"),
        ("gptq-8-bits-act-order", f"{UP}.g_idx", lambda groups: groups.flip(0), "another act-order"),
        ("compressed-w4a8", f"{UP}.weight", lambda codes: codes * 2, "do not fit in 4 bits"),
        ("auto-fp8", f"{UP}.input_scale", lambda scale: scale * 0, "one positive number"),
        ("auto-fp8", "lm_head.weight_scale", lambda _: torch.ones(1), "quantized heads"),
        ("awq-short-group", f"{UP}.act.scales", lambda _: torch.ones(1), "scaled activations"),
    ],
)
def test_tensors_that_contradict_the_settings_are_named(name, tensor, change, complaint, program, plain, tmp_path):
    stored = stored_as(FORMATS[name], plain())[0]
    old = stored.pop(tensor, None)
    stored |= {tensor: change(old)} if change else {}
    folder = write_variant(plain(), tmp_path, stored, quantization_config=FORMATS[name].settings)
    assert complaint in program.error("batch", folder, "-", "--device", "cpu")


def test_overlapping_rules_take_their_makers_precedence(program, plain, tmp_path):
    def weight_bytes(name, settings):
        folder = write_variant(plain(), tmp_path / name, {}, quantization_config=settings)
        return json.loads(program("info", folder, "--json", "--device", "cpu").stdout)["weight_bytes"]

    def dynamic(*rules):
        return gptq(4, 64).settings | {"dynamic": dict(rules)}

    finer, skip = ("+:.*mlp.*", {"group_size": 32}), ("-:.*down_proj", {})
    assert (
        weight_bytes("a", dynamic(finer, skip))
        == weight_bytes("b", dynamic(skip, finer))
        > weight_bytes("c", dynamic(finer))
    )

    def groups(*rules):
        listed = {
            f"group_{i}": {"targets": [target], "weights": numbers(kind, "channel")}
            for i, (target, kind) in enumerate(rules)
        }
        return compressed("pack", numbers("int4", "channel")) | {"config_groups": listed}

    everything, down = ("re:model.layers.*", "int4"), ("re:.*down_proj", "int8")
    assert (
        weight_bytes("d", groups(everything, down))
        == weight_bytes("e", groups(down, ("Linear", "int4")))
        > weight_bytes("f", groups(everything))
    )


def test_stored_codes_cannot_be_quantized_again(program, plain, tmp_path):
    folder = write_variant(plain(), tmp_path, {}, quantization_config=AWQ.settings)
    for flags in (["--quantize", "fp8"], ["--quantize", "w4a16", "--group-size", "128"]):
        assert "already quantized, to w4a16 in groups of 64" in program.error("info", folder, *flags)


def test_act_order_for_experts_is_refused(program, plain, tmp_path):
    folder = write_variant(plain("mixtral"), tmp_path, {}, quantization_config=gptq(4, 64, desc_act=True).settings)
    assert "not supported for experts" in program.error("info", folder)
