"""The library step: one Llama forward step built from NVIDIA's libraries, as the baseline for the whole engine.

cuBLAS GEMMs, the faster of cuDNN and flash attention, fused element-wise kernels and an argmax, all in one CUDA graph,
on random weights. It pays for no scheduler, paging or host work, so it is a stricter baseline than a server built from
the same parts. In FP8 it has one fixed scale, which the norms and the activation apply; the head and cache stay bf16.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from gpu_ceilings import ATTENTION_BACKENDS, multiply, random_bf16, random_weight, seconds_per_call
from torch.nn.attention import sdpa_kernel

BF16 = torch.bfloat16


@triton.jit
def add_norm_kernel(
    residual: tl.tensor, delta: tl.tensor, gain: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    column = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * WIDTH + column, column < WIDTH
    x = tl.load(residual + at, inside, 0).to(tl.float32) + tl.load(delta + at, inside, 0).to(tl.float32)
    tl.store(residual + at, x, inside)
    y = x * tl.rsqrt(tl.sum(x * x) / WIDTH + 1e-5) * tl.load(gain + column, inside, 0).to(tl.float32)
    tl.store(out + at, y, inside)


@triton.jit
def swiglu_kernel(gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_up + row * 2 * WIDTH + column, column < WIDTH).to(tl.float32)
    up = tl.load(gate_up + row * 2 * WIDTH + WIDTH + column, column < WIDTH).to(tl.float32)
    tl.store(out + row * WIDTH + column, gate * tl.sigmoid(gate) * up, column < WIDTH)


@triton.jit
def rope_store_kernel(
    qkv: tl.tensor,
    angles: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    new: int,
    context: int,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """Rotates q in place; writes rotated k, and v, to the [batch, context, head, dim] caches."""
    token, group = tl.program_id(0).to(tl.int64), tl.program_id(1)
    position = context - new + token % new
    half = tl.arange(0, DIM // 2)[None, :]
    local = tl.arange(0, KV_HEADS)[:, None] * DIM + half
    source = qkv + token * (HEADS + 2 * KV_HEADS) * DIM + group * KV_HEADS * DIM + local
    a, b = tl.load(source).to(tl.float32), tl.load(source + DIM // 2).to(tl.float32)
    cos, sin = tl.load(angles + position * DIM + half), tl.load(angles + position * DIM + DIM // 2 + half)
    slot = (token // new * context + position) * KV_HEADS * DIM + local
    if group < HEADS // KV_HEADS:
        tl.store(source, a * cos - b * sin)
        tl.store(source + DIM // 2, b * cos + a * sin)
    elif group == HEADS // KV_HEADS:
        tl.store(keys + slot, a * cos - b * sin)
        tl.store(keys + slot + DIM // 2, b * cos + a * sin)
    else:
        tl.store(values + slot, a)
        tl.store(values + slot + DIM // 2, b)


class Llama:
    def __init__(self, config: dict[str, Any], dtype: torch.dtype) -> None:
        self.dtype, self.scale = dtype, torch.full((), 0.02**0.5, device="cuda")
        self.width, self.inner = config["hidden_size"], config["intermediate_size"]
        self.heads, self.kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        self.dim = self.width // self.heads
        self.gain = torch.ones(self.width, device="cuda", dtype=BF16)
        shapes = (
            ((self.heads + 2 * self.kv_heads) * self.dim, self.width),
            (self.width, self.width),
            (2 * self.inner, self.width),
            (self.width, self.inner),
        )
        self.layers = [[random_weight(*shape, dtype) for shape in shapes] for _ in range(config["num_hidden_layers"])]
        self.table = random_bf16(config["vocab_size"], self.width) * 0.02
        phase = torch.rand(8192, self.dim // 2, device="cuda") * 6.28
        self.angles = torch.cat([phase.cos(), phase.sin()], 1)

    def add_norm(self, residual: torch.Tensor, delta: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        out = torch.empty_like(residual, dtype=dtype)
        add_norm_kernel[(len(out),)](
            residual, delta, self.gain, out, self.width, triton.next_power_of_2(self.width), num_warps=8
        )
        return out

    def step(self, tokens: torch.Tensor, caches: list[torch.Tensor]) -> torch.Tensor:
        batch, new = tokens.shape
        residual = self.table[tokens.flatten()]
        delta = torch.zeros_like(residual)
        for (w_qkv, w_out, w_gate_up, w_down), (keys, values) in zip(self.layers, caches, strict=True):
            qkv = multiply(self.add_norm(residual, delta, self.dtype), w_qkv, self.scale)
            rope_store_kernel[(batch * new, self.heads // self.kv_heads + 2)](
                qkv, self.angles, keys, values, new, keys.shape[1], self.heads, self.kv_heads, self.dim
            )
            queries = qkv.view(batch, new, -1, self.dim)[:, :, : self.heads]
            mixed = F.scaled_dot_product_attention(
                *(t.transpose(1, 2) for t in (queries, keys, values)), is_causal=new > 1, enable_gqa=True
            )
            delta = multiply(mixed.transpose(1, 2).reshape(batch * new, self.width), w_out, self.scale)
            gate_up = multiply(self.add_norm(residual, delta, self.dtype), w_gate_up, self.scale)
            hidden = torch.empty(batch * new, self.inner, device="cuda", dtype=self.dtype)
            swiglu_kernel[(batch * new, triton.cdiv(self.inner, 1024))](gate_up, hidden, self.inner, 1024)
            delta = multiply(hidden, w_down, self.scale)
        last = self.add_norm(residual, delta, BF16).view(batch, new, -1)[:, -1]
        return (last @ self.table.t()).argmax(-1)

    def seconds(self, batch: int, new: int, context: int) -> float:
        tokens = torch.randint(len(self.table), (batch, new), device="cuda")
        caches = [random_bf16(2, batch, context, self.kv_heads, self.dim) for _ in self.layers]
        times = []
        for backend in ATTENTION_BACKENDS:
            with sdpa_kernel(backend):
                times.append(seconds_per_call([lambda: self.step(tokens, caches)]))
        return min(times)
