r"""Keeps an upstream's key out of what the upstream sends back. A mask is as long as what it hides.

A server may quote the key in an error, and the client must not learn it. But a short key may be an ordinary word, which
must survive in a model's reply. So only a *distinctive* key, one of more than ten characters, is masked everywhere. A
short one is masked only in errors, and only as a whole word.

    Key            Where       Text                    Becomes
    -------------  ----------  ----------------------  ----------------------
    sk-12345678    Anywhere    I saw sk-12345678       I saw ***********
    ollama         An error    bad key: ollama         bad key: ******
    ollama         A reply     Run ollama serve        Run ollama serve

A key is also found where JSON or a URL has escaped its punctuation, as in `a\u002bb` or `a%2Bb` for `a+b`.
"""

import re
from functools import lru_cache

import aiohttp
from multidict import CIMultiDict

from proxy.failure import Failure
from proxy.jsonio import dumps, json_object
from proxy.upstream.headers import end_to_end

_LONGEST_PLACEHOLDER = 10  # characters; "EMPTY", "ollama" and "lm-studio" are usual keys, and also ordinary words
_LONGEST_SPELLING_BYTES = len(r"\u002b")  # of a character
_EVENT_END = re.compile(r"(\n\r?\n)")
_MENTIONS_AN_ERROR = re.compile(
    r'^(?:event: ?)?error\b|"(?:error|detail)"\s*:(?!\s*null)|"(?:object|type)":\s*"error"', re.M
)


class KeyMask:
    """Replaces one key with asterisks. Get one from `key_mask` or `mask_of_request`, which keep its patterns."""

    def __init__(self, key: str | None) -> None:
        key = key or ""  # which is found nowhere
        self._key = key.encode(errors="replace")
        self._is_distinctive = len(key) > _LONGEST_PLACEHOLDER  # so that it is masked even outside an error
        pattern = b"".join(map(_any_spelling, key)) if key else b"(?!)"
        self._pattern = re.compile(
            pattern if self._is_distinctive else rb"(?:(?<!\w)|(?<=\\[nrt]))(?:%b)(?!\w)" % pattern
        )
        self._beginning = re.compile(b"".join(map(_any_spelling_or_the_end, key)) + rb"\Z")

    def in_error(self, data: bytes) -> bytes:
        """Masks the key, short or not, in what is known to be an error."""
        return self._pattern.sub(lambda found: b"*" * len(found[0]), data)

    def in_body(self, data: bytes) -> bytes:
        """Masks the key in a response's body: a short one only if the body has `"error"` in it."""
        return self.in_error(data) if self._is_distinctive or (self._key and b'"error"' in data) else data

    def in_any_text(self, text: str) -> str:
        """Masks a distinctive key. A short one is left, since it may be an ordinary word."""
        return self._in_text(text) if self._is_distinctive else text

    def in_error_events(self, text: str) -> str:
        """Masks the key in those events of a stream that mention an error.

        A key of a few digits is left, since it may be a status.
        """
        if len(self._key) <= 3 and self._key.isdigit():
            return text
        return "".join(
            [self._in_text(event) if _MENTIONS_AN_ERROR.search(event) else event for event in _EVENT_END.split(text)]
        )

    def in_failure(self, failure: Failure) -> Failure:
        """Masks the key in a failure's words and fields, in place, and gives the failure back."""
        failure.message = self._in_text(failure.message)
        failure.upstream_words = failure.upstream_words and self._in_text(failure.upstream_words)
        failure.fields = json_object(self.in_error(dumps(failure.fields)).decode()) or {}
        return failure

    def headers_of(self, response: aiohttp.ClientResponse, *without: frozenset[str]) -> CIMultiDict[str]:
        """Gives those of a response's headers that may be passed on, with the key masked."""
        headers = end_to_end(response.headers, *without)
        if not (self._is_distinctive or response.status >= 400):
            return headers
        return CIMultiDict([(name, self._in_text(value)) for name, value in headers.items()])

    def split_undecided(self, data: bytes) -> tuple[bytes, bytes]:
        """Masks one part of a body, and splits it into what can be sent and an ending that may begin the key."""
        data = self.in_body(data)
        if not self._is_distinctive:
            return data, b""
        earliest = max(0, len(data) - _LONGEST_SPELLING_BYTES * len(self._key))
        found = self._beginning.search(data, earliest)
        at = found.start() if found else len(data)
        return data[:at], data[at:]

    def _in_text(self, text: str) -> str:
        return self.in_error(text.encode(errors="surrogatepass")).decode(errors="surrogatepass")


def _any_spelling(character: str) -> bytes:
    """Gives a pattern for a character as it is, and as JSON or a URL may escape it."""
    plain = re.escape(character.encode(errors="replace"))
    if character.isascii() and character.isalnum():
        return plain
    return rb"(?:\\?%b|(?i:\\u%04x|%%%02x))" % (plain, ord(character), ord(character))


def _any_spelling_or_the_end(character: str) -> bytes:
    """Gives a pattern for the character, or for data that ends before it or inside its escape."""
    is_never_escaped = character.isascii() and character.isalnum()
    cut_escape = b"" if is_never_escaped else rb"(?i:\\(?:u[0-9a-f]{0,3})?|%[0-9a-f]?)?"
    return rb"(?:%b|%b\Z)" % (_any_spelling(character), cut_escape)


key_mask = lru_cache(maxsize=32)(KeyMask)


def mask_of_request(response: aiohttp.ClientResponse) -> KeyMask:
    """Gives the mask for the key that was sent, even the client's own: the inspector shows errors to others."""
    sent = response.request_info.headers
    return key_mask((sent.get("Authorization") or sent.get("X-Api-Key") or "").removeprefix("Bearer").strip())
