"""Small seeded models, and what transformers computes from them when weights, inputs or the cache are rounded."""

import copy
import functools
import json
import os
import subprocess

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

# PyTorch's threads spin while they wait for each other, which takes minutes on a busy machine.
torch.set_num_threads(1)

FP8 = torch.float8_e4m3fn
# Many short prompts, so that one input that rounds the other way spoils few tokens.
PROMPTS = torch.randint(256, (32, 6), generator=torch.Generator().manual_seed(0))
SIZES = {"vocab_size": 256, "hidden_size": 128, "num_hidden_layers": 2, "max_position_embeddings": 256}
# The MLP's width leaves a short last group of 128.
LLAMA = {"intermediate_size": 320, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
FAMILIES = {
    "llama": LLAMA | {"attention_bias": True, "mlp_bias": True},
    "qwen3": LLAMA,
    "gemma2": LLAMA | {"query_pre_attn_scalar": 64, "sliding_window": 32, "attn_logit_softcapping": None},
    "phi3": {"intermediate_size": 320, "num_attention_heads": 2, "num_key_value_heads": 1},
    "mixtral": LLAMA | {"intermediate_size": 128, "num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt_neox": {"intermediate_size": 320, "num_attention_heads": 2},
    "gptj": {"n_inner": 320, "n_head": 2, "rotary_dim": 32},
    "gpt2": {"n_head": 2},
}


def write_model(folder, family="llama", dtype=torch.float32, outliers=1.0, **sizes):
    """A checkpoint whose tokens are bytes. `outliers` multiplies a few gains, as in large models."""
    torch.manual_seed(1)
    ids = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(family, **ids, **SIZES | FAMILIES[family] | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if parameter.ndim >= 2:
            torch.nn.init.normal_(parameter, std=0.08)
        else:
            torch.nn.init.normal_(parameter, mean=0 if name.endswith("bias") else 1, std=0.2)
            if name.endswith("layernorm.weight"):
                parameter[::32] *= outliers
                parameter /= outliers**0.5
    model.to(dtype).save_pretrained(folder)

    vocabulary = {piece: index for index, piece in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    return folder


def open_model(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options).eval()


def read_tensors(folder):
    return load_file(folder / "model.safetensors")


def write_variant(source, folder, tensors, **settings):
    """`source` with other tensors, and more in its config.json."""
    folder.mkdir(exist_ok=True)
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))
    return folder


def projections(tensors):
    """The modules that get quantized."""
    return [
        name.removesuffix(".weight")
        for name, tensor in tensors.items()
        if tensor.ndim == 2 and (".layers." in name or ".h." in name) and not name.endswith(".gate.weight")
    ]


def round_symmetric(values, kind, scale=None):
    """What is left of values after 8 bits: with one scale, or else one for each row."""
    if scale is None:
        scale = values.float().abs().amax(-1, keepdim=True).clamp(min=1e-30) / (448 if kind == "fp8" else 127)
    steps = values.float() / scale
    codes = steps.clamp(-448, 448).to(FP8).float() if kind == "fp8" else steps.round().clamp(-128, 127)
    return (codes * scale).to(values.dtype)


@functools.cache
def inputs_on(device, kind):
    """What a device rounds a mode's inputs to. Only Hopper's kernels take FP8."""
    if device == "cpu" or kind != "fp8":
        return kind
    query = ["nvidia-smi", "--id=0", "--query-gpu=compute_cap", "--format=csv,noheader"]
    is_hopper = subprocess.check_output(query, text=True).startswith("9.")
    return kind if is_hopper and os.environ.get("TESSERA_GPU_PATH", "").lower() != "sm80" else None


def round_inputs(model, kind, modules, scales=None):
    for name in modules if kind else []:
        scale = scales and scales[name]
        hook = lambda _, inputs, scale=scale: round_symmetric(inputs[0], kind, scale)  # noqa: E731
        model.get_submodule(name).register_forward_pre_hook(hook)
    return model


def watch_cache(model, change):
    """Attention reads change(layer, keys, values)."""

    def attend(module, query, key, value, *arguments, **options):
        return sdpa_attention_forward(module, query, *change(module.layer_idx, key, value), *arguments, **options)

    transformers.AttentionInterface.register("watched", attend)
    model.set_attn_implementation("watched")
    return model


def logprobs_of(model, prompts=PROMPTS):
    with torch.no_grad():
        logits = model(prompts, use_cache=False).logits[:, :-1].float()
    return logits.log_softmax(-1).gather(-1, prompts[:, 1:, None])[..., 0]


class Tessera:
    def __init__(self, program):
        self.program = program

    def __call__(self, *arguments, stdin=None, status=0):
        command = [str(word) for word in (self.program, *arguments)]
        result = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=300)
        assert result.returncode == status, result.stderr
        return result

    def error(self, *arguments, status=1):
        result = self(*arguments, stdin="", status=status)
        assert result.stdout == "" and result.stderr.count("error: ") == 1
        return result.stderr.splitlines()[-1]

    def logprobs(self, folder, *flags, device="cpu"):
        """Of each token of PROMPTS but the first."""
        requests = [json.dumps({"prompt": ids, "max_tokens": 0, "prompt_logprobs": 0}) for ids in PROMPTS.tolist()]
        flags += ("--device", device, "--kv-tokens", "4096")
        flags += ("--threads", "1") if device == "cpu" else ("--dtype", "bf16")
        lines = self("batch", folder, "-", *flags, stdin="\n".join(requests)).stdout.splitlines()
        scores = [json.loads(line)["choices"][0]["prompt_logprobs"][1:] for line in lines]
        return torch.tensor([[next(iter(token.values()))["logprob"] for token in row] for row in scores])


def rms(errors):
    return errors.square().mean().sqrt().item()


def assert_agrees(ours, model, device="cpu", rounds_activations=False):
    """The CPU computes in fp32, as `model` does. A GPU is held to twice the error of `model` in bf16."""
    truth = logprobs_of(model)
    assert truth.std() > 0.3
    errors = (ours - truth).abs()
    if device != "cpu":
        assert rms(errors) <= 2 * rms(logprobs_of(copy.deepcopy(model).bfloat16()) - truth)
    elif rounds_activations:
        # A last bit decides a few activations' codes, which changes all that follows them in their prompts.
        assert errors.quantile(0.7) < 2e-5 and errors.max() < 0.5
    else:
        assert errors.max() < 2e-5
