"""Tessera's inference engine, in Python. Start with `LLM`; docs/python.md is the manual."""

from ._errors import Error, RequestError
from ._llm import LLM
from ._native import __version__
from ._options import EngineOptions, SamplingParams
from ._outputs import CompletionOutput, Logprob, RequestOutput

__all__ = [
    "LLM",
    "CompletionOutput",
    "EngineOptions",
    "Error",
    "Logprob",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "__version__",
]
