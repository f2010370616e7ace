"""What a client API gives the server, and what the server does for it."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from proxy.failure import Failure
from proxy.jsonio import Json
from proxy.wire.body import Body
from proxy.wire.dialects import Dialect
from proxy.wire.events import Writer, WriterOptions
from proxy.wire.models import Facts, Model


class Services(Protocol):
    """The server, as one request sees it. Its methods raise Failure."""

    @property
    def path(self) -> str: ...

    @property
    def query(self) -> str:
        """As it was spelled, with its `?`; or empty."""

    @property
    def merges_models(self) -> bool:
        """Whether the proxy must list the models itself, because relaying one upstream's list would not do."""

    async def body(self, limit: int | None = None) -> Body: ...

    async def models(self) -> dict[str, Model]: ...

    async def facts(self, models: list[Model]) -> list[Facts]: ...

    async def known_name(self, spellings: list[str], upstream_path: str) -> str | None:
        """The first spelling of a model's name that is known. None only if it is certain that none is."""


@dataclass(slots=True)
class GenerationJob:
    """Have an upstream generate, under the rules."""

    dialect: Dialect
    target: str  # the upstream's path and query
    body: Body  # in that dialect
    new_writer: Callable[[WriterOptions], Writer]
    is_translated: bool = True  # from another API


Answer = GenerationJob | Json | None  # a generation, a JSON document, or None to relay the request


@dataclass(frozen=True)
class Endpoint:
    answer: Callable[[Services], Awaitable[Answer]]
    method: str | None = None  # a request with another method is relayed
    keyless: bool = False
    label: str | None = None  # for the `api` label of the metrics; a generation has its dialect's name


@dataclass(frozen=True)
class ClientApi:
    endpoints: Mapping[str, Endpoint]  # by path; one that ends in a slash stands for all below it too
    error: Callable[[Failure], Json]
    error_paths: tuple[str, ...] = ()  # the beginnings of further paths whose errors have this shape


def refusing(status: int, message: str) -> Endpoint:
    async def refuse(services: Services) -> Answer:
        raise Failure(status, message)

    return Endpoint(refuse)
