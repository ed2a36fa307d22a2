"""Turns the arguments of a call into requests, in the JSON that the server takes."""

import json
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from . import _native
from ._errors import RequestError
from ._options import Array

Prompt: TypeAlias = str | Sequence[int] | Array | Mapping[str, Any]
Conversation: TypeAlias = Sequence[Mapping[str, Any]]


def host_array(array: Array, name: str) -> Any:
    try:
        return np.from_dlpack(array, device="cpu")
    except (BufferError, RuntimeError, TypeError) as error:
        advice = "Give integers, or floats that NumPy has, with no gradient."
        raise RequestError(f"{name} cannot be read through DLPack: {error}. {advice}", name) from error


def is_array(value: object) -> bool:
    return hasattr(value, "__dlpack__")


def plain(value: Any) -> Any:
    """What `json` should write for a value that it does not know."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if is_array(value):
        return host_array(value, "an array").tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence | Set) and not isinstance(value, bytes | bytearray):
        return list(value)
    raise TypeError(f"it holds a value of type {type(value).__name__}")


encode = json.JSONEncoder(default=plain, allow_nan=False, separators=(",", ":")).encode


def member_of(name: str, value: Any) -> str:
    try:
        return f"{encode(name)}:{encode(value)}"
    except RequestError:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        advice = "Give finite numbers, strings, lists, dicts or arrays."
        raise RequestError(f"{name} is not valid: {error}. {advice}", name) from error


def take_floats(options: dict[str, Any], name: str, num_dimensions: int) -> Any:
    """An array of logits goes to the engine as it is: as JSON it would be slow, and too long."""
    if not is_array(options.get(name)):
        return None
    array = host_array(options.pop(name), name)
    if array.ndim != num_dimensions or array.dtype.kind not in "fiu" or array.size == 0:
        wanted = f"real numbers in {num_dimensions} dimension{'s' * (num_dimensions > 1)}"
        raise RequestError(f"{name} is {array.dtype} of shape {array.shape}, but must hold {wanted}.", name)
    return np.ascontiguousarray(array, np.float32)


def take_switch(options: dict[str, Any], name: str) -> bool:
    value = options.pop(name, False)
    if not isinstance(value, bool):
        raise RequestError(f"{name} is {value!r}, but must be True or False.", name)
    return value


def with_source(field: str, source: Any) -> Any:
    """The value of `prompt` or `messages`. vLLM's prompts may be dicts."""
    if field != "prompt" or not isinstance(source, Mapping):
        return source
    if list(source) not in (["prompt"], ["prompt_token_ids"]):
        raise RequestError(f"a prompt has the keys {list(source)}. Give only prompt, or only prompt_token_ids.", field)
    return next(iter(source.values()))


@dataclass(slots=True)
class Request:
    field: str  # "prompt" or "messages"
    source: Any
    options: Mapping[str, Any]

    @property
    def text(self) -> str | None:
        source = with_source(self.field, self.source)
        return source if isinstance(source, str) else None

    def prepare(self, model: _native.Model, stream: bool = False) -> _native.Prepared:
        options = {name: value for name, value in self.options.items() if value is not None}
        for name in ("prompt", "messages"):
            if name in options:
                raise RequestError(f"{name} is not an option. Give it as the first argument.", name)
        if take_switch(options, "stream") and not stream:
            raise RequestError("stream is not an option. Call stream() or stream_async().", "stream")
        logits = take_switch(options, "generation_logits"), take_switch(options, "context_logits")
        if stream and (any(logits) or "prompt_logprobs" in options):
            raise RequestError("prompt_logprobs and logits cannot be streamed. Call generate() or chat() for them.")
        # vLLM gives a count where OpenAI's chats give a switch and a count.
        if self.field == "messages" and not isinstance(options.get("logprobs", False), bool):
            options |= {"logprobs": True, "top_logprobs": options.get("top_logprobs", options["logprobs"])}
        if isinstance(biases := options.get("logit_bias"), Mapping):
            options["logit_bias"] = {str(token): bias for token, bias in biases.items()}
        arrays = take_floats(options, "embedding_bias", 1), take_floats(options, "draft_logits", 2)
        options[self.field] = with_source(self.field, self.source)
        body = "{" + ",".join(member_of(name, value) for name, value in options.items()) + "}"
        return model.prepare(body, stream, *logits, *arrays)


def items_of(values: Any, name: str) -> list[Any]:
    if is_array(values) and not isinstance(values, np.ndarray):
        values = host_array(values, name)
    if isinstance(values, np.ndarray):
        values = values.tolist()
    if not isinstance(values, Iterable) or isinstance(values, str | bytes | Mapping):
        raise RequestError(f"{name} is of type {type(values).__name__}, but must be a list.", name)
    return list(values)


def prompts_of(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | Mapping):
        return [prompts]
    items = items_of(prompts, "prompts")
    return [items] if items and isinstance(items[0], int | float | np.number) else items


def conversations_of(messages: Any) -> list[Any]:
    items = items_of(messages, "messages")
    return [items] if items and not isinstance(items[0], list | tuple) else items


def merged(params: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    if params is not None and not isinstance(params, Mapping):
        raise RequestError(
            f"sampling_params holds a value of type {type(params).__name__}. Use tessera.SamplingParams."
        )
    return {**(params or {}), **options}


def requests_of(field: str, sources: list[Any], params: Any, options: Mapping[str, Any]) -> list[Request]:
    """`params` is for all the requests, or is a list with an entry for each. `options` override it."""
    if not isinstance(params, list | tuple):
        shared = merged(params, options)
        return [Request(field, source, shared) for source in sources]
    if len(params) != len(sources):
        raise RequestError(f"sampling_params has {len(params)} entries for {len(sources)} requests. Give one for each.")
    return [Request(field, source, merged(own, options)) for source, own in zip(sources, params, strict=True)]


def streamed_request(source: Any, params: Any, options: Mapping[str, Any]) -> Request:
    is_chat = isinstance(source, list | tuple) and any(isinstance(item, Mapping) for item in source[:1])
    return Request("messages" if is_chat else "prompt", source, merged(params, options))
