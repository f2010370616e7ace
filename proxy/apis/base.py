"""What a client API gives the server, and what the server does for it."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec

from proxy.failure import Failure
from proxy.jsonio import Json
from proxy.wire.body import Body
from proxy.wire.dialects import ClientNeeds, Dialect, OllamaSettings
from proxy.wire.events import Writer, WriterOptions
from proxy.wire.models import Capabilities, Model


class Services(Protocol):
    """The server, as one request sees it. Its methods raise Failure."""

    path: str
    target: str  # the path and the query, as an upstream is sent them
    headers: Mapping[str, str]

    @property
    def has_limited_key(self) -> bool:
        """Whether the client's key is only for some models."""

    def refuse_if_limited(self, model: str) -> None:
        """Raises 403 if the key is only for some models. It is for a name that is not among `models`.

        Any other key is told that there is no such model.
        """

    @property
    def merges_models(self) -> bool:
        """Whether the proxy must list the models itself, because relaying one upstream's list would not do."""

    def body(self, limit: int | None = None) -> Awaitable[Body]: ...

    async def models(self) -> dict[str, Model]: ...

    async def capabilities(self, models: list[Model]) -> list[Capabilities]: ...

    async def known_name(self, spellings: list[str], upstream_path: str) -> str | None:
        """Returns the first spelling of a model's name that is known, and None only if it is certain that none is."""

    async def has_infill(self, model: str) -> bool:
        """Whether the model's upstream has a route for the middle of a file."""

    async def load_model(self, model: str, settings: OllamaSettings) -> str:
        """Loads or unloads a model, where its upstream does that when asked. Gives Ollama's `done_reason`."""

    async def run_model(self, path: str, body: Body) -> Any:
        """Sends the body to the upstream for its model, and returns the JSON answer."""

    async def count_prompt(self, job: "GenerationJob", patience: float) -> tuple[Json, int | None]:
        """Returns the chat as an upstream would get it, and its tokens if that counts them within `patience`."""

    async def ask_about_chat(self, path: str, body: Body, patience: float) -> Any:
        """Like `run_model`, for the model that a chat would get. It takes no slot, and waits `patience` seconds."""


class GenerationJob(msgspec.Struct):
    """An endpoint's order to the server: have an upstream generate, under the rules, and write the reply so."""

    dialect: Dialect
    target: str  # the upstream's path and query
    body: Body  # in that dialect
    new_writer: Callable[[WriterOptions], Writer]
    needs: ClientNeeds


Answer = GenerationJob | Json | None  # a generation, a JSON document, or None to relay the request


@dataclass(frozen=True)
class Endpoint:
    """What an API does at one path. The server calls `answer` once it has admitted the request."""

    answer: Callable[[Services], Awaitable[Answer]]
    method: str | None = None  # a request with another method is relayed
    keyless: bool = False
    label: str | None = None  # for the `api` label of the metrics; without one, a generation has its dialect's name
    upstream_may_have_it: bool = False  # so under `translate: never` it is relayed instead


@dataclass(frozen=True)
class ClientApi:
    """One API that clients speak: its endpoints, and the shape of its errors. `registry.py` lists them all."""

    name: str
    endpoints: Mapping[str, Endpoint]  # by path or glob; a final /* matches the path before it too
    error: Callable[[Failure], Json]
    error_paths: tuple[str, ...] = ()  # the beginnings of further paths whose errors have this shape
    full_context_status: int | None = None  # if its clients compact only after this one


def refusing(status: int, message: str) -> Endpoint:
    """Makes an endpoint that answers every request with this error."""

    async def refuse(services: Services) -> Answer:
        raise Failure(status, message)

    return Endpoint(refuse)
