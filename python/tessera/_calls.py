"""The state of one call, a batch or a stream, apart from how it waits."""

import time
from collections.abc import Iterator
from typing import Any

from tqdm.auto import tqdm

from . import _native
from ._errors import Error
from ._mailboxes import LoopInbox, ThreadInbox
from ._outputs import RequestOutput, read, whole_output
from ._requests import Request


class Batch:
    """Every request is checked before any runs."""

    def __init__(self, model: _native.Model, requests: list[Request], return_exceptions: bool) -> None:
        self.model = model
        self.requests = requests
        self.return_exceptions = return_exceptions
        self.results: list[Any] = [None] * len(requests)
        self.prepared: dict[int, _native.Prepared] = {}
        self.running: dict[int, _native.Answer] = {}
        self.num_tokens = 0
        self.bar: tqdm | None = None
        for index, request in enumerate(requests):
            try:
                self.prepared[index] = request.prepare(model)
            except Error as error:
                self.results[index] = self.placed(error, index)
                if not return_exceptions:
                    raise

    def placed(self, error: Error, index: int) -> Error:
        if len(self.requests) > 1:
            error.args = (f"request {index}: {error}",)
        return error

    def start(self, inbox: ThreadInbox | LoopInbox, use_tqdm: bool | None) -> None:
        indices = list(self.prepared)
        answers = self.model.submit(list(self.prepared.values()), inbox.mailbox, inbox.call, indices)
        self.running = dict(zip(indices, answers, strict=True))
        self.prepared.clear()
        self.started_at = time.monotonic()
        if use_tqdm or (use_tqdm is None and len(answers) > 1):
            self.bar = tqdm(desc="Generating", total=len(answers), unit="request", disable=False if use_tqdm else None)

    def collect(self, index: int) -> None:
        try:
            self.results[index] = result = whole_output(self.requests[index], self.running.pop(index))
            self.num_tokens += result["usage"]["completion_tokens"]
        except Error as error:
            self.results[index] = self.placed(error, index)
        if self.bar is not None:
            rate = self.num_tokens / (time.monotonic() - self.started_at)
            self.bar.set_postfix_str(f"{rate:,.0f} output tokens/s", refresh=False)
            self.bar.update()

    def close(self) -> None:
        """Cancels whatever still runs. Dropping it would too, but a traceback may keep it for long."""
        for answer in self.running.values():
            answer.cancel()
        if self.bar is not None:
            self.bar.close()

    def outcome(self) -> list[Any]:
        for result in self.results:
            if isinstance(result, Error) and not self.return_exceptions:
                result.results = self.results
                raise result
        return self.results


class Stream:
    def __init__(
        self, model: _native.Model, request: Request, prepared: _native.Prepared, inbox: ThreadInbox | LoopInbox
    ) -> None:
        self.request = request
        [self.answer] = model.submit([prepared], inbox.mailbox, inbox.call, [0])
        self.prompt_token_ids = self.answer.prompt_token_ids()
        self.num_read: dict[int, int] = {}
        self.finished = False

    def take(self) -> Iterator[RequestOutput]:
        """The chunks that are ready, and then the request's error if it failed."""
        lines, self.finished, error = self.answer.take_chunks()
        for number, line in enumerate(lines, 1):
            chunk = read(line, self.request, self.answer, self.num_read)
            chunk.prompt_token_ids = self.prompt_token_ids
            chunk.finished = self.finished and error is None and number == len(lines)
            yield chunk
        if error is not None:
            raise error

    def close(self) -> None:
        self.answer.cancel()
