"""Lets requests that have crowded each other out of a shared context run one at a time.

llama-server's slots share one context. When it is full, all running requests fail, though each would fit alone.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import Iterator
from weakref import WeakValueDictionary


class SharedContext:
    """The requests for one model at one upstream. Those that must run alone go first, in their order."""

    def __init__(self) -> None:
        self.running: set[Share] = set()
        self.to_run_alone: deque[Share] = deque()  # the first of these may be running
        self.changed = asyncio.Event()

    def tell_those_who_wait(self) -> None:
        self.changed.set()
        self.changed.clear()


class Share:
    """One request's part in a shared context."""

    def __init__(self, context: SharedContext) -> None:
        self._context = context
        self.had_company = False  # another request has run beside it

    @property
    def may_run(self) -> bool:
        context = self._context
        return not context.to_run_alone or (context.to_run_alone[0] is self and not context.running)

    async def wait_for_turn(self) -> None:
        while not self.may_run:
            await self._context.changed.wait()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """For the time of one upstream request."""
        running = self._context.running
        self.had_company = bool(running)
        if len(running) == 1:  # any more have had company already
            next(iter(running)).had_company = True
        running.add(self)
        try:
            yield
        finally:
            running.discard(self)
            self._context.tell_those_who_wait()

    def ask_to_run_alone(self) -> None:
        self._context.to_run_alone.append(self)

    def leave(self) -> None:
        if self in self._context.to_run_alone:
            self._context.to_run_alone.remove(self)
            self._context.tell_those_who_wait()


class SharedContexts:
    """A context is kept only while a request has a share in it."""

    def __init__(self) -> None:
        self._contexts: WeakValueDictionary[tuple[str, str], SharedContext] = WeakValueDictionary()

    def new_share(self, url: str, model: str) -> Share:
        if (context := self._contexts.get((url, model))) is None:
            context = self._contexts[url, model] = SharedContext()
        return Share(context)
