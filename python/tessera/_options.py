"""The keywords of the engine and of a request, for type checkers and editors. The engine checks their values."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol, TypeAlias, TypedDict

Path: TypeAlias = str | os.PathLike[str]


class Array(Protocol):
    """An array of NumPy, PyTorch, JAX, CuPy or any other library that speaks DLPack."""

    def __dlpack__(self, *args: Any, **keywords: Any) -> Any: ...


class EngineOptions(TypedDict, total=False):
    """The command line's engine flags, with underscores for dashes. None is the same as leaving one out."""

    device: str | None
    dtype: str | None
    quantize: str | None
    group_size: int | None
    kv_dtype: str | None
    max_context: int | None
    max_batch: int | None
    max_step_tokens: int | None
    kv_tokens: int | None
    memory_fraction: float | None
    page_size: int | None
    attention_window: int | None
    draft: Path | None
    draft_tokens: int | None
    adapters: Mapping[str, Path] | None
    max_beam_width: int | None
    threads: int | None
    deterministic: bool | None
    prefix_cache: bool | None
    cuda_graphs: bool | None
    random_weights: bool | None
    tp: int | None
    pp: int | None
    devices: Sequence[int] | None
    chat_template: Path | None
    tool_format: str | None

    # vLLM's names for some of those.
    block_size: int | None
    enable_prefix_caching: bool | None
    enforce_eager: bool | None
    gpu_memory_utilization: float | None
    kv_cache_dtype: str | None
    max_model_len: int | None
    max_num_batched_tokens: int | None
    max_num_seqs: int | None
    pipeline_parallel_size: int | None
    tensor_parallel_size: int | None


class SamplingParams(TypedDict, total=False):
    """The fields of a request, as docs/requests.md gives them. Calling this class makes a plain dict."""

    max_tokens: int | None
    max_completion_tokens: int | None
    min_tokens: int | None
    n: int | None
    seed: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    top_p_decay: float | None
    top_p_min: float | None
    top_p_reset_id: int | None

    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | Array | None
    stop_token_sequences: Sequence[Sequence[int]] | None
    ignore_eos: bool | None

    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    no_repeat_ngram_size: int | None
    logit_bias: Mapping[int, float] | None
    embedding_bias: Sequence[float] | Array | None
    bad_words: Sequence[str] | None
    bad_words_token_ids: Sequence[Sequence[int]] | None

    beam_width: int | None
    length_penalty: float | None
    early_stopping: bool | Literal["never"] | None
    beam_diversity: float | None

    draft_token_ids: Sequence[int] | Array | None
    draft_logits: Sequence[Sequence[float]] | Array | None
    draft_acceptance_threshold: float | None

    response_format: Mapping[str, Any] | None
    structured_outputs: Mapping[str, Any] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    reasoning_effort: str | None
    chat_template_kwargs: Mapping[str, Any] | None
    add_generation_prompt: bool | None
    add_special_tokens: bool | None

    logprobs: int | None
    top_logprobs: int | None
    prompt_logprobs: int | None
    echo: bool | None
    generation_logits: bool | None
    context_logits: bool | None

    model: str | None
    cache_salt: str | None
    custom_id: Any
