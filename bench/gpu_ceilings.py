"""What this GPU and NVIDIA's libraries reach: read bandwidth, cuBLAS, and cuDNN or flash attention.

Every figure is the median of CUDA-graph replays on random data, with weights and keys rotated out of L2.
"""

import statistics
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch.nn.attention import SDPBackend, sdpa_kernel

ATTENTION_BACKENDS = (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION)


def random_bf16(*shape: int) -> torch.Tensor:
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)


def seconds_per_call(calls: Sequence[Callable[[], object]], replays: int = 9) -> float:
    """Median time of one of `calls`, all captured back to back in one graph."""
    for call in calls[:2]:
        call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    times: list[float] = []
    for _ in range(replays + 2):
        start, end = torch.cuda.Event(True), torch.cuda.Event(True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3 / len(calls))
    return statistics.median(times[2:])


@triton.jit
def read_kernel(data: tl.tensor, sums: tl.tensor, BLOCK: tl.constexpr) -> None:
    block = tl.program_id(0)
    tl.store(sums + block, tl.sum(tl.load(data + block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK))))


def read_bytes_per_second() -> float:
    data = torch.randn(1 << 30, device="cuda")
    sums = torch.empty(data.numel() // 8192, device="cuda")
    call = partial(read_kernel[(sums.numel(),)], data, sums, BLOCK=8192, num_warps=8)
    return data.nbytes / seconds_per_call([call] * 4)


def multiply(x: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """x times the transposed weight, in the weight's type. In FP8 both have the one fixed scale."""
    if weight.dtype == torch.bfloat16:
        return F.linear(x, weight)
    return torch._scaled_mm(x.to(weight.dtype), weight.t(), scale, scale, out_dtype=torch.bfloat16)


def random_weight(outputs: int, inputs: int, dtype: torch.dtype) -> torch.Tensor:
    weight = random_bf16(outputs, inputs)
    return weight * 0.02 if dtype == torch.bfloat16 else weight.to(dtype)


def gemm_seconds(rows: int, outputs: int, inputs: int, dtype: torch.dtype) -> float:
    """With as many calls, and as many copies of the weight, as kernel_bench uses."""
    x, scale = random_bf16(rows, inputs).to(dtype), torch.full((), 0.02**0.5, device="cuda")
    num_copies = min(64, -(-400_000_000 // (outputs * inputs * dtype.itemsize)))
    weights = [random_weight(outputs, inputs, dtype) for _ in range(num_copies)]
    num_calls = 64 if rows <= 256 else max(8, num_copies)
    return seconds_per_call([partial(multiply, x, weights[i % num_copies], scale) for i in range(num_calls)])


def attention_seconds(batch: int, queries: int, keys: int, heads: tuple[int, int, int]) -> float:
    """The faster library. `heads` is the number of query heads, of KV heads, and their size. Causal for a prefill."""
    num_query, num_kv, size = heads
    shapes = ((batch, num_query, queries, size), (batch, num_kv, keys, size), (batch, num_kv, keys, size))
    attend = partial(F.scaled_dot_product_attention, is_causal=queries > 1, enable_gqa=True)
    calls = [partial(attend, *(random_bf16(*shape) for shape in shapes)) for _ in range(8)]
    times = []
    for backend in ATTENTION_BACKENDS:
        with sdpa_kernel(backend):
            times.append(seconds_per_call(calls))
    return min(times)
