"""Every family's logits against transformers, on small seeded checkpoints that transformers writes.

It needs only this folder, torch, transformers and the dump_logits program, and no network.
"""

import functools
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import chatglm_oracle
import pytest
import torch
import transformers
from compare_layers import first_differing_layer
from safetensors.torch import save_file
from variants import DTYPES, VARIANTS, Variant, falcon, make_model, write_checkpoint

# PyTorch's threads spin while they wait for each other, which takes minutes on a busy machine.
torch.set_num_threads(1)

TWO_POSITIONS = "chatglm-6b"
NAMES = [*VARIANTS, TWO_POSITIONS]

# Each step lists (row, number of tokens, whether logits are wanted). Decoding crosses the end of a page in
# rows 0 to 2, and windows of 62 to 65 in row 2. Only rows 0 and 1 outgrow LongRoPE's short context.
STEPS = [
    [(0, 187, True)],
    [(1, 37, False)],
    [(0, 1, True), (1, 70, False), (2, 2, True), (3, 1, True)],
    [(2, 56, True), (0, 1, True), (1, 16, True)],
    *[[(0, 1, True), (1, 1, True), (2, 1, True)]] * 10,
    [(1, 5, True), (0, 19, True)],
    *[[(0, 1, True)]] * 3,
]
TOKENS = torch.randint(333, (4, 221), generator=torch.Generator().manual_seed(0))


def lay_out_steps():
    """The input of dump_logits, the (row, position) of each row of its output, and each row's length."""
    lengths, lines, sampled = [0] * len(TOKENS), [], []
    for step in STEPS:
        fields = []
        for row, count, wants_logits in step:
            fields += [row, int(wants_logits), count, *TOKENS[row, lengths[row] : lengths[row] + count].tolist()]
            lengths[row] += count
            if wants_logits:
                sampled.append((row, lengths[row] - 1))
        lines.append(" ".join(map(str, fields)))
    return "\n".join(lines).encode(), sampled, lengths


STEPS_TEXT, SAMPLED, LENGTHS = lay_out_steps()
PROMPT_LENGTHS = {row: count for step in reversed(STEPS) for row, count, _ in step}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Gives a checkpoint's folder for the reference, and its folder for Tessera."""

    @functools.cache
    def write(name):
        folder = tmp_path_factory.mktemp(name)
        if name == TWO_POSITIONS:
            chatglm_oracle.write_checkpoint(folder)
            return folder, folder
        return folder, write_checkpoint(VARIANTS[name], folder)

    return write


def load(name, folder, dtype):
    options = {"dtype": DTYPES[dtype], "attn_implementation": VARIANTS[name].attention}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


@functools.cache
def reference_logits(name, folder, dtype):
    """Each row runs alone, since transformers chooses LongRoPE's factors by the longest of a batch."""
    rows = [TOKENS[row, :length] for row, length in enumerate(LENGTHS)]
    if name == TWO_POSITIONS:
        logits = [chatglm_oracle.logits(folder, DTYPES[dtype], row, PROMPT_LENGTHS[i]) for i, row in enumerate(rows)]
    else:
        model = load(name, folder, dtype)
        with torch.inference_mode():
            logits = [model(row[None], use_cache=False).logits[0] for row in rows]
    return torch.stack([logits[row][position] for row, position in SAMPLED]).float()


def run_steps(build_dir, folder, *arguments):
    command = [build_dir / "dump_logits", folder, *arguments]
    result = subprocess.run(command, input=STEPS_TEXT, capture_output=True, timeout=120)
    assert result.returncode == 0, result.stderr.decode()
    return torch.frombuffer(bytearray(result.stdout), dtype=torch.float32).reshape(len(SAMPLED), -1)


@pytest.fixture(scope="module")
def tessera_logits(request, build_dir, folders):
    """Runs a few programs at a time, since a GPU takes longer to start than to compute."""

    chosen = (item for item in request.session.items if item.path == request.path)
    names = {item.callspec.params["name"] for item in chosen if "tessera_logits" in item.fixturenames}

    @functools.cache
    def start_all(device, dtype):
        return {name: pool.submit(run_steps, build_dir, folders(name)[1], device, dtype) for name in names}

    with ThreadPoolExecutor(4) as pool:
        yield lambda name, device, dtype: start_all(device, dtype)[name].result()


@pytest.mark.parametrize("name", NAMES)
def test_fp32_logits_match_transformers_to_rounding(name, device, folders, tessera_logits):
    truth = reference_logits(name, folders(name)[0], "fp32")
    ours = tessera_logits(name, device, "fp32")
    print(f"{name} {device} fp32: largest error {(ours - truth).abs().max():.2e}")
    assert truth.std() > 0.5
    torch.testing.assert_close(ours, truth, rtol=0, atol=5e-5)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_16_bit_logits_are_as_close_to_fp32_as_those_of_transformers(name, dtype, device, folders, tessera_logits):
    truth = reference_logits(name, folders(name)[0], "fp32")

    def errors(logits):
        """Root mean squares: of all the rows, and of the worst, which shows a fault at one position."""
        rows = (logits - truth).square().mean(dim=1)
        return rows.mean().sqrt().item(), rows.max().sqrt().item()

    ours, our_worst = errors(tessera_logits(name, device, dtype))
    theirs, their_worst = errors(reference_logits(name, folders(name)[0], dtype))
    print(
        f"{name} {device} {dtype}: error {ours:.2e}, transformers' {theirs:.2e}, ratio {ours / theirs:.2f};"
        f" worst row {our_worst:.2e}, transformers' {their_worst:.2e}"
    )
    assert ours <= 1.5 * theirs
    assert our_worst <= 1.5 * their_worst


def relative_error(logits, truth):
    """Of the worst row."""
    return ((logits - truth).norm(dim=1) / truth.norm(dim=1)).max().item()


@pytest.mark.parametrize("name", ["gemma3-text", "gptj", "falcon-40b", "qwen3-moe-some-dense", TWO_POSITIONS])
def test_every_shape_of_layer_runs_quantized(name, device, build_dir, folders):
    truth = reference_logits(name, folders(name)[0], "fp32")
    error = relative_error(run_steps(build_dir, folders(name)[1], device, "fp16", "--quantize", "int8"), truth)
    print(f"{name} {device} int8: relative error {error:.3f}")
    # Rounding costs a few percent. An input that is stale or wrongly scaled costs about a hundred.
    assert 0.005 < error < 0.1


def write_lora(model, folder, modules, rank):
    """Writes a random adapter as PEFT would, and merges it into the model."""
    tensors, alpha = {}, 3 * rank
    for name, module in model.named_modules():
        if name.endswith(modules):
            weight = module.weight.data.T if isinstance(module, transformers.Conv1D) else module.weight.data
            down, up = 0.05 * torch.randn(rank, weight.shape[1]), 0.2 / rank**0.5 * torch.randn(weight.shape[0], rank)
            tensors |= {f"base_model.model.{name}.lora_A.weight": down, f"base_model.model.{name}.lora_B.weight": up}
            weight += alpha / rank * up @ down
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": alpha}))


# The modules that the adapters of rows 0 and 1 change. The other rows have none.
ADAPTED = {
    "gemma3-multimodal": [("q_proj", "v_proj", "up_proj"), ("k_proj", "v_proj", "o_proj", "gate_proj", "down_proj")],
    "gpt2": [("c_attn",), ("c_attn", "c_proj", "c_fc")],
    "falcon-40b": [("query_key_value", "dense_h_to_4h"), ("dense",)],
    "phi3-longrope": [("qkv_proj",), ("gate_up_proj",)],
    "mixtral": [("q_proj", "k_proj"), ("v_proj",)],
}


@pytest.mark.parametrize("name", ADAPTED)
def test_rows_with_different_adapters_match_their_merged_models(name, device, build_dir, folders, tmp_path):
    torch.manual_seed(2)
    folder, _ = folders(name)
    plain = reference_logits(name, folder, "fp32")
    truth, options = plain.clone(), []
    for row, (modules, rank) in enumerate(zip(ADAPTED[name], [3, 20], strict=True)):
        model = load(name, folder, "fp32")
        write_lora(model, tmp_path / str(row), modules, rank)
        options += ["--lora", tmp_path / str(row)]
        indices, positions = zip(*((i, at) for i, (own, at) in enumerate(SAMPLED) if own == row), strict=True)
        with torch.no_grad():
            truth[list(indices)] = model(TOKENS[None, row, : LENGTHS[row]], use_cache=False).logits[0, list(positions)]

    dtype, tolerance = ("fp32", 2e-5) if device == "cpu" else ("fp16", 0.01)
    assert relative_error(run_steps(build_dir, folder, device, dtype, *options), truth) < tolerance
    quantized = functools.partial(run_steps, build_dir, folder, device, dtype, "--quantize", "int8")
    rounding = relative_error(quantized(), plain)
    error = relative_error(quantized(*options), truth)
    print(f"{name} {device} int8: relative error {error:.3f} with adapters, {rounding:.3f} without")
    assert error < 2 * rounding < relative_error(plain, truth)


def test_the_first_layer_that_differs_is_found(build_dir, folders):
    name = "gemma3-multimodal"
    folder, _ = folders(name)
    model = load(name, folder, "fp32")
    command = [build_dir / "dump_logits", folder, "cpu", "fp32"]
    assert first_differing_layer(command, model, 20, 1e-4) is None
    for layer in 2, 1, 0:
        model.get_decoder().layers[layer].mlp.up_proj.weight.data[0] *= -1
        assert first_differing_layer(command, model, 20, 1e-4) == layer


def test_alibi_slopes_that_are_not_powers_of_two_are_those_of_transformers(build_dir, tmp_path):
    write_checkpoint(Variant("falcon", falcon(12, alibi=True, num_hidden_layers=1)), tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert first_differing_layer([build_dir / "dump_logits", tmp_path, "cpu", "fp32"], model, 300, 2e-5) is None


def test_a_residual_beyond_the_range_of_fp16_does_not_overflow(device, build_dir, tmp_path):
    """Published Gemma 3 weights have such a residual."""
    name = "gemma3-text"
    model = make_model(VARIANTS[name])
    model.model.layers[0].post_feedforward_layernorm.weight.data.fill_(5e4)
    model.save_pretrained(tmp_path)
    assert not reference_logits(name, tmp_path, "fp16").isfinite().all()
    truth = reference_logits(name, tmp_path, "fp32")
    ours = run_steps(build_dir, tmp_path, device, "fp16")
    assert (ours - truth).norm() < 0.02 * truth.norm()
