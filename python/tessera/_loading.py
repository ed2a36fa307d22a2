"""Loads a model: turns keywords into the command line's flags, and reports progress."""

import logging
import os
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from tqdm.auto import tqdm

from . import _native
from ._errors import Error
from ._mailboxes import PATIENCE_S
from ._options import EngineOptions, Path

logger = logging.getLogger("tessera")

# The flags know the other names of vLLM's that EngineOptions has.
FLAGS = {
    "adapters": "--adapter",
    "block_size": "--page-size",
    "enforce_eager": "--no-cuda-graphs",
    "kv_cache_dtype": "--kv-dtype",
    "max_num_batched_tokens": "--max-step-tokens",
}
NEGATED_FLAGS = {
    "cuda_graphs": "--no-cuda-graphs",
    "prefix_cache": "--no-prefix-cache",
    "enable_prefix_caching": "--no-prefix-cache",
}
DTYPES = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16", "float32": "fp32"}


def text_of(value: object) -> bytes:
    if isinstance(value, list | tuple):
        return b",".join(map(text_of, value))
    return os.fsencode(value if isinstance(value, bytes | os.PathLike) else str(value))


def setting_of(keyword: str, value: Any) -> tuple[str, str, bool | list[bytes]]:
    """The keyword, its flag, and either the state of a switch or the value for each use of the flag."""
    if keyword not in EngineOptions.__annotations__:
        raise TypeError(f"LLM() has no option {keyword!r}. Leave it out; tessera.EngineOptions lists the options.")
    flag = (FLAGS | NEGATED_FLAGS).get(keyword, "--" + keyword.replace("_", "-"))
    if isinstance(value, bool):
        return keyword, flag, value != (keyword in NEGATED_FLAGS)
    if keyword == "adapters":
        if not isinstance(value, Mapping) or any("=" in str(name) for name in value):
            raise Error("adapters must be a dict from names, which have no '=', to folders.")
        return keyword, flag, [text_of(name) + b"=" + text_of(folder) for name, folder in value.items()]
    if keyword == "dtype":
        value = DTYPES.get(str(value).removeprefix("torch."), value)
    return keyword, flag, [text_of(value)]


class Progress:
    """A bar for each file, on a terminal or in a notebook. The engine calls it often, so it is also the way out."""

    def __init__(self) -> None:
        self.abandoned = threading.Event()
        self.label: str | None = None
        self.bar: tqdm | None = None

    def __call__(self, label: str, done_bytes: int, total_bytes: int) -> None:
        if self.abandoned.is_set():
            raise Error("loading was interrupted.")
        if self.bar is None or label != self.label:
            self.close()
            self.label = label
            self.bar = tqdm(desc=label, total=total_bytes, unit="B", unit_scale=True, leave=False, disable=None)
        self.bar.update(done_bytes - self.bar.n)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


def load(model: Path, options: Mapping[str, Any]) -> _native.Model:
    settings = [setting_of(keyword, value) for keyword, value in options.items() if value is not None]
    progress = Progress()

    def work() -> _native.Model:
        try:
            return _native.Model(os.fsencode(model), settings, progress, logger.log)
        finally:
            progress.close()

    # On a thread of its own, Ctrl-C need not wait for it, and it leaves this thread's current CUDA device alone.
    loader = ThreadPoolExecutor(1, "tessera-load")
    try:
        loading = loader.submit(work)
        while wait([loading], PATIENCE_S).not_done:
            pass
        return loading.result()
    finally:
        progress.abandoned.set()
        loader.shutdown(wait=False)
