"""The client of a proxy that is running, here or on a team's server: its address, its key and its models."""

import asyncio
import contextlib
import os
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import urlsplit

import aiohttp
import msgspec

from proxy.agents.base import KEY_VARIABLE, without_profile
from proxy.commands.offered_models import chat_models
from proxy.config.schema import checked_url
from proxy.failure import Failure
from proxy.jsonio import Json, json_object, loads
from proxy.server.pages.own_pages import MODELS_PAGE
from proxy.wire.dialects import CHAT_PATH
from proxy.wire.models import Offer

_HEALTH_PAGE = "/_proxy/health"
_HEALTH_SECONDS = 5
_REFUSAL_SECONDS = 3
_LIST_SECONDS = 10
_LOADING_SECONDS = 300
_REASONS = {  # the first that fits counts
    TimeoutError: "it did not answer in time",
    aiohttp.ClientConnectorCertificateError: "its certificate is not trusted. For a private CA, set SSL_CERT_FILE",
    aiohttp.ClientSSLError: "TLS failed; check whether it speaks https",
    aiohttp.ClientConnectorDNSError: "its host name is unknown",
    aiohttp.ClientConnectorError: "nothing accepts connections there",
    Exception: "it did not answer in HTTP; check whether it needs https://",
}


class NoProxy(Failure):
    """Nothing answers at the address, or something that is no think-proxy."""

    def __init__(self, message: str) -> None:
        super().__init__(502, message)


class _Answer(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes


def proxy_address(url: str) -> str:
    """Gives a URL as users write it with a scheme, and without /v1. Raises ValueError, which never quotes it."""
    url = checked_url(url, example="https://llm.example.com", advice_on_keys=f"put the key in {KEY_VARIABLE}")
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc}{parts.path.removesuffix('/v1')}"


class RunningProxy:
    """Asks the proxy at an address, with the user's key. It follows no redirect, and ignores HTTP_PROXY."""

    def __init__(self, address: str) -> None:
        self.address = address  # without /v1; it may end in /p/PROFILE
        self.key = os.environ.get(KEY_VARIABLE, "").strip()

    async def identify(self) -> None:
        """Raises NoProxy unless a think-proxy answers. It sends no key, which a mistyped address must not get."""
        url = without_profile(self.address) + _HEALTH_PAGE
        answer = await self._send(url, {}, _HEALTH_SECONDS)
        if answer.status in (502, 503, 504):
            raise NoProxy(f"No think-proxy answers at {self.address}: it, or a gateway, says {answer.status}.")
        if answer.status != 200 or json_object(answer.body.decode(errors="replace")) != {"status": "ok"}:
            raise NoProxy(
                f"The server at {self.address} is no think-proxy: {url} is not its page (status {answer.status}). "
                "Check the address and its path. For a model server, use --upstream."
            )

    async def check_key(self) -> None:
        """Raises Failure if the key or the profile is refused. The page of models cannot tell: it is open to all."""
        try:
            async with asyncio.timeout(_REFUSAL_SECONDS):
                answer = await self._ask("/v1/models", _LIST_SECONDS)
        except TimeoutError:  # a refusal comes at once, so the request was passed on to a busy upstream
            return
        if answer.status == 401 and "WWW-Authenticate" in answer.headers:  # without it, an upstream has refused
            problem = "refuses the key in" if self.key else "needs a key. Put yours in"
            raise Failure(401, f"The proxy at {self.address} {problem} {KEY_VARIABLE}.")
        if 400 <= answer.status < 500:
            raise self._refusal(answer)

    async def offer(self) -> Offer:
        """Gives the models that the key may use."""
        answer = await self._ask(MODELS_PAGE, _LIST_SECONDS)
        if answer.status != 200:
            raise self._refusal(answer)
        try:
            return msgspec.convert(loads(answer.body), Offer)
        except ValueError:
            message = f"The models of the proxy at {self.address} cannot be read. It may be of another version."
            raise Failure(502, message) from None

    async def loaded_offer(self, chosen: str | None, small: str | None) -> Offer:
        """Gives the models, after a chat of one token has loaded the one to use, if only then its context is known."""
        offer = await self.offer()
        first = chat_models(offer, chosen, small)[0]
        if not first.context_awaits_loading:
            return offer
        chat = {"model": first.name, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        with contextlib.suppress(NoProxy):  # a warning then says that the context is assumed
            await self._ask(CHAT_PATH, _LOADING_SECONDS, chat)
            return await self.offer()
        return offer

    async def _ask(self, path: str, seconds: float, body: Json | None = None) -> _Answer:
        if not self.key.isprintable():
            raise Failure(400, f"{KEY_VARIABLE} holds a line break, or another character that no key has.")
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        return await self._send(self.address + path, headers, seconds, body)

    async def _send(self, url: str, headers: Mapping[str, str], seconds: float, body: Json | None = None) -> _Answer:
        method = "POST" if body else "GET"
        timeout = aiohttp.ClientTimeout(total=seconds)
        try:
            async with aiohttp.request(
                method, url, headers=headers, json=body, timeout=timeout, allow_redirects=False
            ) as response:
                answer = _Answer(response.status, response.headers, await response.read())
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            reason = next(words for kind, words in _REASONS.items() if isinstance(error, kind))
            raise NoProxy(f"No proxy answers at {self.address}: {reason}.") from None
        if 300 <= answer.status < 400:
            target = self._quoted(answer.headers.get("Location", "another address"))
            raise NoProxy(f"{url} redirects to {target}, which is not followed. Give --proxy the proxy's own address.")
        return answer

    def _refusal(self, answer: _Answer) -> Failure:
        words = self._quoted(Failure.reported(answer.body, answer.status).message)
        if answer.status in (401, 403) and not self.key:
            words += f". If you have a key, put it in {KEY_VARIABLE}."
        return Failure(answer.status, f"The proxy at {self.address} answered {answer.status}: {words}")

    def _quoted(self, text: str) -> str:
        """Shortens a server's words, and takes the key out, since an error page may repeat the request."""
        return (text.replace(self.key, "***") if self.key else text)[:500]
