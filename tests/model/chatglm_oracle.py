"""The first ChatGLM-6B, which transformers lacks, written from the GLM and GLM-130B papers."""

import json

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

CONFIG = {
    "model_type": "chatglm",
    "position_encoding_2d": True,
    "vocab_size": 512,
    "hidden_size": 128,
    "inner_hidden_size": 192,
    "num_layers": 3,
    "num_attention_heads": 2,
    "max_sequence_length": 512,
    "layernorm_epsilon": 1e-3,
}


def write_checkpoint(folder):
    torch.manual_seed(1)
    width, hidden = CONFIG["hidden_size"], CONFIG["inner_hidden_size"]
    shapes = {
        "input_layernorm": [width],
        "attention.query_key_value": [3 * width, width],
        "attention.dense": [width, width],
        "post_attention_layernorm": [width],
        "mlp.dense_h_to_4h": [hidden, width],
        "mlp.dense_4h_to_h": [width, hidden],
    }
    modules = {f"layers.{i}.{name}": shape for i in range(CONFIG["num_layers"]) for name, shape in shapes.items()}
    tensors = {"transformer.layers.0.attention.rotary_emb.inv_freq": torch.ones(16)}
    for name, shape in (modules | {"final_layernorm": [width]}).items():
        weight = 0.1 * torch.randn(shape) if len(shape) == 2 else 1 + 0.3 * torch.randn(shape)
        tensors |= {f"transformer.{name}.weight": weight, f"transformer.{name}.bias": 0.3 * torch.randn(shape[0])}
    for name in "transformer.word_embeddings.weight", "lm_head.weight":
        tensors[name] = 0.1 * torch.randn(CONFIG["vocab_size"], width)
    save_file({name: tensor.half() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))


def rotate(x, positions):
    """Each element of the first half and its partner in the second are one complex number."""
    size = x.shape[-1]
    angles = positions[:, None] / 10000 ** (torch.arange(0, size, 2) / size)
    turned = torch.complex(*x.float().chunk(2, dim=-1)) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], dim=-1).to(x.dtype)


def logits(folder, dtype, tokens, prompt_length):
    tensors = {name: tensor.to(dtype) for name, tensor in load_file(folder / "model.safetensors").items()}

    def of(module):
        return tensors[f"transformer.{module}.weight"], tensors[f"transformer.{module}.bias"]

    def norm(x, module):
        return functional.layer_norm(x, x.shape[-1:], *of(module), CONFIG["layernorm_epsilon"])

    # The prompt's last token starts a span, which fills in the mask just before it. All see the text before the span.
    length, text = len(tokens), prompt_length - 1
    in_text = torch.tensor([*range(text), *[text - 1] * (length - text)])
    in_span = torch.tensor([*[0] * text, *range(1, length - text + 1)])
    visible = torch.ones(length, length, dtype=torch.bool).tril()
    visible[:, :text] = True

    def place(x):
        first, second = x.chunk(2, dim=-1)
        return torch.cat([rotate(first, in_text), rotate(second, in_span)], dim=-1)

    alpha = (2 * CONFIG["num_layers"]) ** 0.5
    x = tensors["transformer.word_embeddings.weight"][tokens]
    for layer in (f"layers.{index}" for index in range(CONFIG["num_layers"])):
        x = norm(x, f"{layer}.input_layernorm")
        qkv = functional.linear(x, *of(f"{layer}.attention.query_key_value"))
        query, key, value = qkv.view(length, CONFIG["num_attention_heads"], 3, -1).permute(2, 1, 0, 3)
        mixed = functional.scaled_dot_product_attention(place(query), place(key), value, visible)
        x = alpha * x + functional.linear(mixed.transpose(0, 1).flatten(1), *of(f"{layer}.attention.dense"))
        x = norm(x, f"{layer}.post_attention_layernorm")
        hidden = functional.gelu(functional.linear(x, *of(f"{layer}.mlp.dense_h_to_4h")), approximate="tanh")
        x = alpha * x + functional.linear(hidden, *of(f"{layer}.mlp.dense_4h_to_h"))
    return functional.linear(norm(x, "final_layernorm"), tensors["lm_head.weight"])
