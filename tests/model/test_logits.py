"""Every family's logits against transformers, on small seeded checkpoints that transformers writes.

It needs only torch, transformers and the dump_logits program, and no network.
"""

import functools
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import pytest
import torch
import transformers

# PyTorch's threads spin while they wait for each other, which takes minutes on a busy machine.
torch.set_num_threads(1)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
SIZES = {"vocab_size": 512, "hidden_size": 128, "num_hidden_layers": 2, "max_position_embeddings": 512}
# With so short an original context, the tokens below meet all three bands of frequencies.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 50000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}


@dataclass
class Variant:
    model_type: str
    settings: dict
    stored: str = "bf16"
    save_options: dict = field(default_factory=dict)
    old_spelling: bool = False
    claims_tied: bool = False  # config.json ties a head that the files hold apart
    bare: bool = False  # saved without the head and the prefix, as the first GPT-2 was


def llama_like(num_heads, num_kv_heads, head_size, **settings):
    heads = {"num_attention_heads": num_heads, "num_key_value_heads": num_kv_heads, "head_dim": head_size}
    return {"intermediate_size": 192, **heads, **settings}


VARIANTS = {
    "llama2": Variant("llama", llama_like(2, 2, 64, rms_norm_eps=0.05), stored="fp16", claims_tied=True),
    "llama3-sharded": Variant(
        "llama",
        llama_like(4, 1, 128, rope_parameters=LLAMA3_ROPE),
        save_options={"max_shard_size": "200KB"},
        old_spelling=True,
    ),
    "llama-tied-group3": Variant(
        "llama", llama_like(6, 2, 64, hidden_size=192, tie_word_embeddings=True, rope_parameters=LLAMA3_ROPE)
    ),
    "llama-mqa-biases": Variant(
        "llama", llama_like(2, 1, 64, attention_bias=True, mlp_bias=True, vocab_size=501), stored="fp32"
    ),
    "qwen2-group7": Variant("qwen2", llama_like(7, 1, 64, rope_theta=1e6, tie_word_embeddings=True), old_spelling=True),
    "qwen3": Variant("qwen3", llama_like(4, 2, 128, rope_theta=1e6)),
    "qwen3-biases": Variant("qwen3", llama_like(2, 1, 64, attention_bias=True, tie_word_embeddings=True)),
    "gpt2": Variant("gpt2", {"n_head": 2, "vocab_size": 333}, stored="fp32", bare=True),
    "gpt2-untied-erf": Variant(
        "gpt2", {"n_head": 1, "n_inner": 320, "activation_function": "gelu", "tie_word_embeddings": False}
    ),
}

# Each step lists (row, number of tokens, whether logits are wanted). Every row's decoding crosses the end of a page.
STEPS = [
    [(0, 187, True)],
    [(1, 37, False)],
    [(0, 1, True), (1, 70, False), (2, 1, True)],
    [(2, 57, True), (0, 1, True), (1, 16, True)],
    *[[(0, 1, True), (1, 1, True), (2, 1, True)]] * 10,
    [(1, 5, True), (0, 19, True)],
    *[[(0, 1, True)]] * 3,
]
TOKENS = torch.randint(333, (3, 221), generator=torch.Generator().manual_seed(0))


def lay_out_steps():
    """The input of dump_logits, and the (row, position) of each row of its output."""
    lengths, lines, sampled = [0] * len(TOKENS), [], []
    for step in STEPS:
        fields = []
        for row, count, wants_logits in step:
            fields += [row, int(wants_logits), count, *TOKENS[row, lengths[row] : lengths[row] + count].tolist()]
            lengths[row] += count
            if wants_logits:
                sampled.append((row, lengths[row] - 1))
        lines.append(" ".join(map(str, fields)))
    return "\n".join(lines).encode(), sampled


STEPS_TEXT, SAMPLED = lay_out_steps()


def write_checkpoint(variant, folder):
    torch.manual_seed(1)
    settings = json.loads(json.dumps(SIZES | variant.settings))  # a deep copy, since transformers edits it
    config = transformers.AutoConfig.for_model(variant.model_type, bos_token_id=0, eos_token_id=0, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    # Fresh models have gains of 1, biases of 0 and nearly uniform attention, all of which would hide faults.
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2:
            torch.nn.init.normal_(parameter, std=0.1)
        else:
            torch.nn.init.normal_(parameter, mean=0 if name.endswith("bias") else 1, std=0.3)
    model.to(DTYPES[variant.stored])
    (model.base_model if variant.bare else model).save_pretrained(folder, **variant.save_options)

    saved = json.loads((folder / "config.json").read_text())
    if variant.old_spelling:
        rope = saved.pop("rope_parameters")
        saved |= {"torch_dtype": saved.pop("dtype"), "rope_theta": rope.pop("rope_theta")}
        saved["rope_scaling"] = None if rope["rope_type"] == "default" else {"type": rope.pop("rope_type"), **rope}
    if variant.claims_tied:
        saved["tie_word_embeddings"] = True
    (folder / "config.json").write_text(json.dumps(saved))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in VARIANTS}
    for name, folder in folders.items():
        write_checkpoint(VARIANTS[name], folder)
    return folders


@functools.cache
def reference_logits(folder, dtype):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=DTYPES[dtype])
    rows, positions = zip(*SAMPLED, strict=True)
    with torch.inference_mode():
        return model(TOKENS, use_cache=False).logits[rows, positions].float()


@pytest.fixture(scope="module")
def tessera_logits(build_dir, folders):
    """Runs a few programs at a time, since a GPU takes longer to start than to compute."""

    @functools.cache
    def start_all(device, dtype):
        def start(folder):
            command = [build_dir / "dump_logits", folder, device, dtype]
            return pool.submit(subprocess.run, command, input=STEPS_TEXT, capture_output=True, timeout=120)

        return {name: start(folder) for name, folder in folders.items()}

    def logits(name, device, dtype):
        result = start_all(device, dtype)[name].result()
        assert result.returncode == 0, result.stderr.decode()
        return torch.frombuffer(bytearray(result.stdout), dtype=torch.float32).reshape(len(SAMPLED), -1)

    with ThreadPoolExecutor(4) as pool:
        yield logits


@pytest.mark.parametrize("name", VARIANTS)
def test_fp32_logits_match_transformers_to_rounding(name, folders, tessera_logits):
    truth = reference_logits(folders[name], "fp32")
    ours = tessera_logits(name, "cpu", "fp32")
    print(f"{name} cpu fp32: largest error {(ours - truth).abs().max():.2e}")
    assert truth.std() > 0.5
    torch.testing.assert_close(ours, truth, rtol=0, atol=5e-5)


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_16_bit_logits_are_as_close_to_fp32_as_those_of_transformers(name, dtype, device, folders, tessera_logits):
    truth = reference_logits(folders[name], "fp32")

    def errors(logits):
        """Root mean squares: of all the rows, and of the worst, which shows a fault at one position."""
        rows = (logits - truth).square().mean(dim=1)
        return rows.mean().sqrt().item(), rows.max().sqrt().item()

    ours, our_worst = errors(tessera_logits(name, device, dtype))
    theirs, their_worst = errors(reference_logits(folders[name], dtype))
    print(
        f"{name} {device} {dtype}: error {ours:.2e}, transformers' {theirs:.2e}, ratio {ours / theirs:.2f};"
        f" worst row {our_worst:.2e}, transformers' {their_worst:.2e}"
    )
    assert ours <= 1.5 * theirs
    assert our_worst <= 1.5 * their_worst
