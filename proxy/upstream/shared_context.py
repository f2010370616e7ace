"""Lets requests that have crowded each other out of a shared context run one at a time.

llama-server's slots share one context. When it is full, all running requests fail with `Context size has been
exceeded.`, though each would fit alone.

So a request that fails like that after it `had_company` asks to run alone. It waits until nothing runs, and other
requests wait until it has left. For one that had no company, the context is simply too small.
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
        """Whether nobody has asked to run alone, or else this is the first who has, and nothing is running."""
        context = self._context
        return not context.to_run_alone or (context.to_run_alone[0] is self and not context.running)

    async def wait_for_turn(self) -> None:
        while not self.may_run:
            await self._context.changed.wait()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Counts the request as running for the time of one upstream request, and notes who has had company."""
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
        """Joins the line of those that run alone, and stays in it until `leave`."""
        self._context.to_run_alone.append(self)

    def leave(self) -> None:
        """Gives up its place in that line, if it has one, so that others may run."""
        if self in self._context.to_run_alone:
            self._context.to_run_alone.remove(self)
            self._context.tell_those_who_wait()


class SharedContexts:
    """Hands out shares in each model's context. A context is kept only while a request has a share in it."""

    def __init__(self) -> None:
        self._contexts: WeakValueDictionary[tuple[str, str], SharedContext] = WeakValueDictionary()

    def new_share(self, url: str, model: str) -> Share:
        if (context := self._contexts.get((url, model))) is None:
            context = self._contexts[url, model] = SharedContext()
        return Share(context)
