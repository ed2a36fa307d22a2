"""Writes a Llama GGUF of random F16 weights, for timing llama.cpp."""

import math
import struct
from pathlib import Path
from typing import Any

import numpy as np

F32, F16 = 0, 1


def text(value: str) -> bytes:
    return struct.pack("<Q", len(value)) + value.encode()


def typed(value: str | int | float) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", 8) + text(value)
    return struct.pack("<II", 4, value) if isinstance(value, int) else struct.pack("<If", 6, value)


def tensor_shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    width, inner, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    kv = width // config["num_attention_heads"] * config["num_key_value_heads"]
    shapes: dict[str, tuple[int, ...]] = {"token_embd": (width, vocab), "output_norm": (width,)}
    if not config["tie_word_embeddings"]:
        shapes["output"] = (width, vocab)
    layer = {
        "attn_norm": (width,),
        "attn_q": (width, width),
        "attn_k": (width, kv),
        "attn_v": (width, kv),
        "attn_output": (width, width),
        "ffn_norm": (width,),
        "ffn_gate": (width, inner),
        "ffn_up": (width, inner),
        "ffn_down": (inner, width),
    }
    for index in range(config["num_hidden_layers"]):
        shapes.update({f"blk.{index}.{name}": shape for name, shape in layer.items()})
    return shapes


def write_random_gguf(config: dict[str, Any], path: Path) -> None:
    metadata = {
        "general.architecture": "llama",
        "tokenizer.ggml.model": "none",
        "llama.vocab_size": config["vocab_size"],
        "llama.context_length": config["max_position_embeddings"],
        "llama.embedding_length": config["hidden_size"],
        "llama.feed_forward_length": config["intermediate_size"],
        "llama.block_count": config["num_hidden_layers"],
        "llama.attention.head_count": config["num_attention_heads"],
        "llama.attention.head_count_kv": config["num_key_value_heads"],
        "llama.attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "llama.rope.freq_base": config["rope_theta"],
        "llama.rope.dimension_count": config["hidden_size"] // config["num_attention_heads"],
    }
    shapes = tensor_shapes(config)
    header = b"GGUF" + struct.pack("<IQQ", 3, len(shapes), len(metadata))
    header += b"".join(text(key) + typed(value) for key, value in metadata.items())
    offset = 0
    for name, shape in shapes.items():
        kind = F16 if len(shape) > 1 else F32
        header += text(f"{name}.weight") + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)
        offset += math.prod(shape) * (2 if kind == F16 else 4)

    pool = (np.random.default_rng(0).standard_normal(1 << 24, np.float32) * 0.02).astype(np.float16)
    with path.open("wb") as out:
        out.write(header + bytes(-len(header) % 32))
        for shape in shapes.values():
            out.write((np.resize(pool, shape) if len(shape) > 1 else np.ones(shape, np.float32)).tobytes())
