"""Against the makers' own code: llmcompressor writes what we read, and compressed-tensors reads what we write."""

import pytest
import torch
import transformers
from quantization_packing import as_awq, as_gptq, round_weight
from quantization_support import (
    PROMPTS,
    assert_agrees,
    inputs_on,
    logprobs_of,
    open_model,
    projections,
    read_tensors,
    rms,
    round_inputs,
    write_model,
)

pytestmark = pytest.mark.acceptance


def open_compressed(folder):
    """transformers' model, and a plain one with the weights that it dequantized."""
    model = open_model(folder, quantization_config=transformers.CompressedTensorsConfig(run_compressed=False))
    logprobs_of(model)
    config = transformers.AutoConfig.from_pretrained(folder)
    del config.quantization_config
    plain = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    stored = model.state_dict()
    plain.load_state_dict({name: stored[name] for name in plain.state_dict()})
    return model, plain


def check_against_transformers(program, device, folder, inputs):
    model, plain = open_compressed(folder)
    modules = projections(plain.state_dict())
    stored = read_tensors(folder)
    scales = {module: stored[name].item() for module in modules if (name := f"{module}.input_scale") in stored}
    unrounded = logprobs_of(plain)
    ours = program.logprobs(folder, device=device)
    assert_agrees(
        ours, round_inputs(plain, inputs_on(device, inputs), modules, scales or None), device, inputs is not None
    )
    if inputs and device == "cpu":
        # compressed-tensors rounds inputs a little differently: it takes INT8's largest to 127.5, and has groups.
        assert rms(ours - logprobs_of(model)) < 2 * rms(ours - unrounded)


@pytest.mark.parametrize(
    ("method", "scheme", "inputs"),
    [
        ("rtn", "FP8", "fp8"),
        ("rtn", "FP8_DYNAMIC", "fp8"),
        ("rtn", "FP8_BLOCK", "fp8"),
        ("rtn", "W8A16", None),
        ("rtn", "W4A16", None),
        ("rtn", "W4AFP8", "fp8"),
        ("static", "W8A8", "int8"),
        ("smoothquant", "W8A8", "int8"),
        ("awq", "W4A16_ASYM", None),
        ("gptq", "W4A16", None),
    ],
)
def test_llmcompressor_checkpoints_give_the_logits_of_their_weights(
    method, scheme, inputs, device, program, tmp_path, monkeypatch
):
    from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform import AWQModifier, SmoothQuantModifier

    # Its AWQ pins memory for a GPU even where there is none.
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    group = preset_name_to_scheme(scheme, ["Linear"])
    if method == "static":
        group.input_activations = QuantizationArgs(num_bits=8, strategy="tensor")
    modifier = GPTQModifier if method == "gptq" else QuantizationModifier
    recipe = {"awq": [AWQModifier()], "smoothquant": [SmoothQuantModifier()]}.get(method, [])
    recipe.append(modifier(config_groups={"group_0": group}, ignore=["lm_head"]))

    source = write_model(tmp_path / "plain", intermediate_size=384)
    model = open_model(source)
    dataset = Dataset.from_dict({"input_ids": PROMPTS.tolist(), "attention_mask": torch.ones_like(PROMPTS).tolist()})
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, pad_token="!")
    oneshot(model=model, processor=tokenizer, dataset=dataset, recipe=recipe, num_calibration_samples=len(PROMPTS))
    model.save_pretrained(tmp_path / "theirs", save_compressed=True)
    check_against_transformers(program, device, tmp_path / "theirs", inputs)


@pytest.mark.parametrize(
    ("family", "flags", "inputs"),
    [
        ("llama", "fp8", "fp8"),
        ("llama", "fp8 --method smoothquant --static-inputs --kv-scales", "fp8"),
        ("llama", "int8 --method smoothquant", "int8"),
        ("llama", "int8 --method gptq --static-inputs", "int8"),
        ("llama", "w8a16", None),
        ("llama", "w8a16 --group-size 64", None),
        ("llama", "w4a16 --group-size 0", None),
        ("llama", "w4a16 --group-size 64 --method awq", None),
        ("llama", "w4a8 --group-size 0 --method gptq", "fp8"),
        ("gemma2", "w4a16 --group-size 64 --method awq", None),
        ("gpt_neox", "w4a16 --group-size 64 --method gptq", None),
        ("mixtral", "w8a16 --group-size 64 --method gptq", None),
    ],
)
def test_our_checkpoints_open_in_transformers_and_agree(family, flags, inputs, device, program, plain, text, tmp_path):
    calibration = ["--calibration", text] if "--method" in flags else []
    program("quantize", plain(family), tmp_path / "ours", "--to", *flags.split(), *calibration)
    check_against_transformers(program, device, tmp_path / "ours", inputs)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "ours").encode("a")


@pytest.mark.parametrize(("maker", "bits"), [("awq", 4), ("gptq", 4), ("gptq", 8)])
def test_the_tests_pack_as_the_exporters_of_awq_and_gptq_do(maker, bits):
    """AutoRound, which comes with llmcompressor, carries the packing code of AutoAWQ and AutoGPTQ."""
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    torch.manual_seed(0)
    linear = torch.nn.Linear(256, 64, bias=False)
    rounded = round_weight(linear.weight.data, f"int{bits}", group=64, symmetric=False, dtype=torch.float16)
    linear.weight.data = rounded.values
    if maker == "awq":
        theirs = WQLinear_GEMM.from_linear(linear, 4, 64, scales=rounded.scales.T, zeros=rounded.zeros.T, device="cpu")
    else:
        theirs = QuantLinear(bits, 64, 256, 64, bias=False)
        theirs.pack_248_bits(linear, rounded.scales, rounded.zeros, device="cpu")
    ours = as_awq(rounded) if maker == "awq" else as_gptq(rounded)
    for name in ("qweight", "qzeros", "scales"):
        assert ours[name].equal(getattr(theirs, name)), name
