"""Rounds a weight, and lays it out as each maker of checkpoints does."""

from dataclasses import dataclass

import torch
from quantization_support import FP8


@dataclass
class Rounded:
    """Integer codes and zero points are unsigned."""

    bits: int
    codes: torch.Tensor  # [rows, inputs]
    scales: torch.Tensor  # [blocks of rows, groups]
    zeros: torch.Tensor
    groups: torch.Tensor  # of each input
    values: torch.Tensor  # what the codes stand for


def round_weight(weight, kind, *, rows=1, group=0, symmetric=True, shuffled=False, dtype=torch.float32):
    """`rows` by `group` elements share a scale, where 0 is all."""
    num_rows, num_inputs = weight.shape
    groups = torch.arange(num_inputs) // (group or num_inputs)
    if shuffled:
        groups = groups[torch.randperm(num_inputs, generator=torch.Generator().manual_seed(num_inputs))]
    blocks = torch.arange(num_rows) // (rows or num_rows)
    cells = blocks[:, None] * (groups.max() + 1) + groups

    def over_cells(reduction):
        found = torch.zeros(cells.max() + 1).scatter_reduce(0, cells.flatten(), weight.flatten(), reduction)
        return found.reshape(blocks.max() + 1, -1)

    low, high = over_cells("amin"), over_cells("amax")
    bits = 4 if kind == "int4" else 8
    if symmetric:
        scales = torch.maximum(-low, high) / {"fp8": 448, "int8": 127, "int4": 7.5}[kind]
        zeros = torch.full_like(scales, 0 if kind == "fp8" else 2 ** (bits - 1))
    else:
        scales = (high - low) / (2**bits - 1)
        zeros = (-low / scales).round()
    scales = scales.to(dtype)
    scale, zero = scales.float().flatten()[cells], zeros.flatten()[cells]
    if kind == "fp8":
        codes = (weight / scale).clamp(-448, 448).to(FP8)
    else:
        codes = ((weight / scale).round() + zero).clamp(0, 2**bits - 1).long()
    return Rounded(bits, codes, scales, zeros.long(), groups.int(), (codes.float() - zero) * scale)


def pack(values, bits, order=None):
    """Each run of a row's values becomes a 32-bit word, whose field i holds value order[i]."""
    fields = values.reshape(len(values), -1, 32 // bits)
    fields = fields[..., order] if order else fields
    return (fields << torch.arange(0, 32, bits)).sum(-1).to(torch.int32)


def unpack(words, bits):
    return (words[..., None] >> torch.arange(0, 32, bits)).flatten(1) & (2**bits - 1)


def as_bytes(rounded, scale_name="weight_scale"):
    codes = rounded.codes if rounded.codes.dtype == FP8 else (rounded.codes - 2 ** (rounded.bits - 1)).to(torch.int8)
    return {"weight": codes, scale_name: rounded.scales.squeeze() if rounded.scales.numel() == 1 else rounded.scales}


def as_packed(rounded):
    tensors = {"weight_packed": pack(rounded.codes, rounded.bits), "weight_scale": rounded.scales}
    tensors["weight_shape"] = torch.tensor(rounded.codes.shape)
    if (rounded.zeros != 2 ** (rounded.bits - 1)).any():
        tensors["weight_zero_point"] = pack(rounded.zeros.T, rounded.bits).T
    if (rounded.groups.diff() < 0).any():
        tensors["weight_g_idx"] = rounded.groups
    return tensors


def as_awq(rounded):
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {
        "qweight": pack(rounded.codes.T, 4, order),
        "qzeros": pack(rounded.zeros.T, 4, order),
        "scales": rounded.scales.T,
    }


def as_gptq(rounded, version=1):
    zeros = pack(rounded.zeros.T - (1 if version == 1 else 0), rounded.bits)
    codes = pack(rounded.codes, rounded.bits).T
    return {"qweight": codes, "qzeros": zeros, "scales": rounded.scales.T, "g_idx": rounded.groups}


def dequantize_written(tensors, module, bits):
    """The weight that `tessera quantize` wrote, and each element's scale and unsigned zero point."""
    packed = tensors.get(f"{module}.weight_packed")
    codes = tensors[f"{module}.weight"].float() if packed is None else unpack(packed, bits)
    scales = tensors[f"{module}.weight_scale"].float()
    zeros = torch.full_like(scales, 0 if packed is None else 2 ** (bits - 1))
    if f"{module}.weight_zero_point" in tensors:
        zeros = unpack(tensors[f"{module}.weight_zero_point"].T, bits).T
    scales, zeros = (each.repeat_interleave(codes.shape[1] // each.shape[1], 1) for each in (scales, zeros))
    return (codes - zeros) * scales, scales, zeros
