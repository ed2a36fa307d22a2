"""What a request gives back: OpenAI's object, which also has vLLM's attributes."""

import json
import logging
from dataclasses import dataclass, field
from typing import Any

from . import _native
from ._requests import Request

logger = logging.getLogger("tessera")


@dataclass(slots=True)
class Logprob:
    """Of the raw logits, before any bias, penalty, grammar or temperature."""

    logprob: float
    rank: int | None
    """From 1. None for a token that is not among the likeliest that were asked for."""
    decoded_token: str


@dataclass(slots=True)
class CompletionOutput:
    """One of a request's `n` choices or, in a stream, what that choice has gained."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None
    """`stop`, `length` or `tool_calls`. None in a stream, until the choice's last chunk."""
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, Logprob]] | None = None
    """For each of `token_ids`, by id: the token itself first, and then the likeliest."""
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    beam_score: float | None = None
    logits: Any = field(default=None, compare=False)
    """With `generation_logits`: a NumPy array of float32, [token_ids, vocabulary]."""


class RequestOutput(dict[str, Any]):
    """As a dict, the completion, chat completion or chunk that the server would send."""

    prompt: str | None = None
    """None for a chat, and for a prompt of token ids."""
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    """The choices. A chunk has one."""
    finished: bool = True
    """False for all but the last chunk of a stream."""
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    """For each of `prompt_token_ids`; the first has None."""
    prompt_logits: Any = None
    """With `context_logits`: a NumPy array of float32, [prompt_token_ids, vocabulary]."""

    @property
    def text(self) -> str:
        """Short for `outputs[0].text`."""
        return self.outputs[0].text

    @property
    def request_id(self) -> str:
        return self["id"]

    @property
    def num_cached_tokens(self) -> int | None:
        """Of the prompt, found in the prefix cache. None in a chunk."""
        return self["usage"]["prompt_tokens_details"]["cached_tokens"] if "usage" in self else None


def logprobs_of(scores: list[tuple[int, float, int | None, str]]) -> dict[int, Logprob]:
    return {token: Logprob(logprob, rank, text) for token, logprob, rank, text in scores}


def read(line: str, request: Request, answer: _native.Answer, num_read: dict[int, int]) -> RequestOutput:
    """`num_read` counts each choice's tokens in earlier chunks, and is brought up to date."""
    result = RequestOutput(json.loads(line))
    result.prompt = request.text
    result.outputs = []
    for choice in result["choices"]:
        index, token_ids = choice["index"], choice.get("token_ids", [])
        message = choice.get("message") or choice.get("delta") or {}
        output = CompletionOutput(
            index=index,
            text=choice.get("text") or message.get("content") or "",
            token_ids=token_ids,
            finish_reason=choice["finish_reason"],
            cumulative_logprob=choice.get("cumulative_logprob"),
            reasoning=message.get("reasoning"),
            tool_calls=message.get("tool_calls", []),
            beam_score=choice.get("beam_score"),
        )
        first = num_read.get(index, 0)
        num_read[index] = first + len(token_ids)
        if (scores := answer.logprobs(index, first, len(token_ids))) is not None:
            output.logprobs = [logprobs_of(each) for each in scores]
        result.outputs.append(output)
    if "warning" in result:
        logger.warning("%s", result["warning"])
    return result


def whole_output(request: Request, answer: _native.Answer) -> RequestOutput:
    result = read(answer.response(), request, answer, {})
    result.prompt_token_ids = result["prompt_token_ids"]
    if (scores := answer.prompt_logprobs()) is not None:
        result.prompt_logprobs = [logprobs_of(each) or None for each in scores]
    if request.options.get("context_logits"):
        result.prompt_logits = answer.prompt_logits()
    if request.options.get("generation_logits"):
        for output in result.outputs:
            output.logits = answer.logits(output.index)
    return result
