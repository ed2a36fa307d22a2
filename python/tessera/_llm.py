"""The one class that users construct."""

import asyncio
from collections.abc import AsyncGenerator, Generator, Iterable, Sequence
from contextlib import closing
from typing import Any, Self, TypeAlias, Unpack

from ._calls import Batch, Stream
from ._loading import load
from ._mailboxes import LoopInboxes, ThreadInbox
from ._options import EngineOptions, Path, SamplingParams
from ._outputs import RequestOutput
from ._requests import Conversation, Prompt, Request, conversations_of, prompts_of, requests_of, streamed_request

BatchParams: TypeAlias = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A loaded model. Any number of threads and event loops may use it at once, and their requests share its steps.

    `model` is a folder or a Hugging Face id, `org/name[@revision]`. The keywords are the command line's engine flags.
    """

    def __init__(self, model: Path, **options: Unpack[EngineOptions]) -> None:
        self._model = load(model, options)
        self._loop_inboxes = LoopInboxes()

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: BatchParams = None,
        *,
        use_tqdm: bool | None = None,
        return_exceptions: bool = False,
        **options: Unpack[SamplingParams],
    ) -> list[RequestOutput]:
        """Continues one prompt or many, each a string or token ids, and returns an output for each, in order.

        `sampling_params` is for all the prompts, or is a list with an entry for each; keywords override it.
        A progress bar is shown for a batch on a terminal, unless `use_tqdm` says otherwise. A bad request raises
        before any runs or, with `return_exceptions`, has its exception in its place in the list.
        """
        requests = requests_of("prompt", prompts_of(prompts), sampling_params, options)
        return self._run(requests, use_tqdm, return_exceptions)

    def chat(
        self,
        messages: Conversation | Iterable[Conversation],
        sampling_params: BatchParams = None,
        *,
        use_tqdm: bool | None = None,
        return_exceptions: bool = False,
        **options: Unpack[SamplingParams],
    ) -> list[RequestOutput]:
        """As `generate`, for one conversation or many, each a list of OpenAI's messages."""
        requests = requests_of("messages", conversations_of(messages), sampling_params, options)
        return self._run(requests, use_tqdm, return_exceptions)

    def stream(
        self,
        prompt: Prompt | Conversation,
        sampling_params: SamplingParams | None = None,
        **options: Unpack[SamplingParams],
    ) -> Generator[RequestOutput, None, None]:
        """Yields the answer to one prompt or conversation as it grows. Each chunk has only what is new.

        The request starts at the first iteration. Closing or dropping the generator cancels it.
        """
        request = streamed_request(prompt, sampling_params, options)
        inbox = ThreadInbox()
        with closing(Stream(self._model, request, request.prepare(self._model, stream=True), inbox)) as stream:
            while not stream.finished:
                if inbox.wait():
                    yield from stream.take()

    async def generate_async(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: BatchParams = None,
        *,
        use_tqdm: bool | None = None,
        return_exceptions: bool = False,
        **options: Unpack[SamplingParams],
    ) -> list[RequestOutput]:
        """As `generate`, without blocking the event loop. Cancelling the task cancels its requests."""
        requests = requests_of("prompt", prompts_of(prompts), sampling_params, options)
        return await self._run_async(requests, use_tqdm, return_exceptions)

    async def chat_async(
        self,
        messages: Conversation | Iterable[Conversation],
        sampling_params: BatchParams = None,
        *,
        use_tqdm: bool | None = None,
        return_exceptions: bool = False,
        **options: Unpack[SamplingParams],
    ) -> list[RequestOutput]:
        """As `chat`, without blocking the event loop. Cancelling the task cancels its requests."""
        requests = requests_of("messages", conversations_of(messages), sampling_params, options)
        return await self._run_async(requests, use_tqdm, return_exceptions)

    async def stream_async(
        self,
        prompt: Prompt | Conversation,
        sampling_params: SamplingParams | None = None,
        **options: Unpack[SamplingParams],
    ) -> AsyncGenerator[RequestOutput, None]:
        """As `stream`, for `async for`."""
        request = streamed_request(prompt, sampling_params, options)
        prepared = await asyncio.to_thread(request.prepare, self._model, stream=True)
        with self._loop_inboxes.open() as inbox, closing(Stream(self._model, request, prepared, inbox)) as stream:
            while not stream.finished:
                await inbox.wait()
                for chunk in stream.take():
                    yield chunk

    @property
    def max_context(self) -> int:
        """The most tokens that a prompt and its answer may have together."""
        return self._model.max_context()

    def statistics(self) -> dict[str, int]:
        """How many sequences wait and run now, and counts of steps and tokens since the model was loaded."""
        return self._model.statistics()

    def close(self) -> None:
        """Frees the model's memory now. Calls that are waiting, and any later ones, raise Error."""
        self._model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, requests: list[Request], use_tqdm: bool | None, return_exceptions: bool) -> list[Any]:
        inbox = ThreadInbox()
        with closing(Batch(self._model, requests, return_exceptions)) as batch:
            batch.start(inbox, use_tqdm)
            while batch.running:
                for index in inbox.wait():
                    batch.collect(index)
        return batch.outcome()

    async def _run_async(self, requests: list[Request], use_tqdm: bool | None, return_exceptions: bool) -> list[Any]:
        # Tokenizing, and compiling a grammar, would hold up the loop.
        batch = await asyncio.to_thread(Batch, self._model, requests, return_exceptions)
        with self._loop_inboxes.open() as inbox, closing(batch):
            batch.start(inbox, use_tqdm)
            while batch.running:
                batch.collect(await inbox.wait())
        return batch.outcome()
