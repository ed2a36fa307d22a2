"""Waits for answers to change, in a thread or in an event loop. The engine's threads never take the GIL."""

import asyncio
import itertools
import os
import select
from collections.abc import Iterator
from contextlib import contextmanager

from ._errors import Error
from ._native import Mailbox

# Python handles a signal only between waits, unless the signal happens to reach the thread that waits.
PATIENCE_S = 0.1


class ThreadInbox:
    """Tells one call which of its requests have news."""

    call = 0

    def __init__(self) -> None:
        self.mailbox = Mailbox()
        self.process = os.getpid()
        self.poller = select.poll()
        self.poller.register(self.mailbox, select.POLLIN)

    def wait(self) -> list[int]:
        """The requests' indices; none, if there is no news for a while."""
        if os.getpid() != self.process:  # it shares the descriptor, and would take its parent's news
            raise Error("this stream belongs to the process that forked this one. Read it there.")
        return [index for _, index in self.mailbox.take()] if self.poller.poll(1000 * PATIENCE_S) else []


class LoopInbox:
    """The same for a coroutine."""

    def __init__(self, mailbox: Mailbox, call: int) -> None:
        self.mailbox = mailbox
        self.call = call
        self.indices: asyncio.Queue[int] = asyncio.Queue()

    async def wait(self) -> int:
        return await self.indices.get()


class LoopInboxes:
    """All the calls in one event loop share a mailbox, so that thousands of them need one file descriptor."""

    def __init__(self) -> None:
        self.calls = itertools.count()
        self.loops: dict[asyncio.AbstractEventLoop, tuple[Mailbox, dict[int, LoopInbox]]] = {}

    @contextmanager
    def open(self) -> Iterator[LoopInbox]:
        loop = asyncio.get_running_loop()
        if loop not in self.loops:
            self.loops[loop] = Mailbox(), {}
            loop.add_reader(self.loops[loop][0].fileno(), self.deliver, *self.loops[loop])
        mailbox, inboxes = self.loops[loop]
        inbox = LoopInbox(mailbox, next(self.calls))
        inboxes[inbox.call] = inbox
        try:
            yield inbox
        finally:
            del inboxes[inbox.call]
            if not inboxes:
                loop.remove_reader(mailbox.fileno())
                del self.loops[loop]

    @staticmethod
    def deliver(mailbox: Mailbox, inboxes: dict[int, LoopInbox]) -> None:
        for call, index in mailbox.take():
            if call in inboxes:  # if not, it was cancelled
                inboxes[call].indices.put_nowait(index)
