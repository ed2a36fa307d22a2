"""Writes a Llama GGUF of random weights, for timing llama.cpp."""

import math
import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

F32 = 0
# The number of each type, and the bytes of a block of 32 elements.
TYPES = {"F16": (1, 64), "Q8_0": (8, 34), "Q4_0": (2, 18)}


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


def random_blocks(kind: str) -> NDArray[np.uint8]:
    """A quantized block is an fp16 scale and then its codes."""
    count, random = 1 << 19, np.random.default_rng(0)
    if kind == "F16":
        return (random.standard_normal((count, 32), np.float32) * 0.02).astype(np.float16).view(np.uint8)
    scales = (random.choice([-1, 1], (count, 1)) * (3e-4 if kind == "Q8_0" else 4e-3)).astype(np.float16)
    return np.hstack([scales.view(np.uint8), random.integers(0, 256, (count, TYPES[kind][1] - 2), np.uint8)])


def write_random_gguf(config: dict[str, Any], kind: str, path: Path) -> None:
    type_number, block_bytes = TYPES[kind]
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
        number = type_number if len(shape) > 1 else F32
        header += text(f"{name}.weight") + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, number, offset)
        offset += math.prod(shape) * (block_bytes if len(shape) > 1 else 128) // 32

    pool = random_blocks(kind)
    with path.open("wb") as out:
        out.write(header + bytes(-len(header) % 32))
        for shape in shapes.values():
            blocks = (math.prod(shape) // 32, block_bytes)
            out.write((np.resize(pool, blocks) if len(shape) > 1 else np.ones(shape, np.float32)).tobytes())
