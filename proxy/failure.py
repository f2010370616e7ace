"""The one way a request goes wrong, whoever is at fault."""

import re
from collections.abc import Iterable
from typing import Any, Self

from proxy.jsonio import Json, dig, dumps, loads

_FULL_TYPE, _FULL_CODE = "exceed_context_size_error", "context_length_exceeded"
_FULL_WORDS = re.compile("Context size has been exceeded|maximum context length", re.IGNORECASE)
_MOST_TOKENS = re.compile(r"maximum context length (?:is|of) (\d{1,12})")
_TOKENS_ASKED = re.compile(r"(?:requested|resulted in|request has)(?: a total of)? (\d{1,12}) (?:input )?tokens")
_ABOUT_THE_OUTPUT = re.compile("Failed to parse input|The model produced output that")  # llama-server's words


class Failure(Exception):
    """`message` is for the client. `cause` is for the log, and never holds a prompt, a reply or a key."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        cause: str | None = None,
        fields: Json | None = None,
        headers: Iterable[tuple[str, str]] = (),
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.cause = cause or message
        self.fields = fields or {}
        self.headers = list(headers)
        self.is_full_context = False
        self.upstream_words: str | None = None  # for the inspector, like `message` never for the log

    @property
    def is_about_output(self) -> bool:
        """The server could not parse what the model wrote."""
        return _ABOUT_THE_OUTPUT.search(self.message) is not None

    @classmethod
    def bad_field(cls, name: str, problem: str) -> Self:
        return cls(400, f"`{name}` {problem}", fields={"param": name})

    @classmethod
    def unreadable(cls, problem: str, data: bytes | None = None) -> Self:
        failure = cls(502, f"The upstream sent something that cannot be read: {problem}")
        failure.upstream_words = None if data is None else data[: 2**16].decode(errors="replace")
        return failure

    @classmethod
    def reply_too_large(cls, limit: int) -> Self:
        return cls(502, f"The reply is larger than {limit} bytes (limits.reply_bytes)")

    @classmethod
    def broken_off(cls) -> Self:
        return cls(502, "The upstream broke off its reply")

    @classmethod
    def reported(cls, report: Any, status: int | None = None) -> Self:
        """An upstream's own error, in any shape. Without an HTTP `status`, the one that it names counts."""
        if isinstance(report, bytes):
            try:
                report = loads(report[5:].partition(b"\n")[0] if report.startswith(b"data:") else report)
            except ValueError:
                report = report.decode(errors="replace").strip()[:2000]
        error = dig(report, "error") or report
        fields = error if isinstance(error, dict) else {}
        if status is None:
            named = (str(dig(place, key)) for place in (error, report) for key in ("status_code", "code"))
            status = next((int(n) for n in named if len(n) == 3 and n.isdecimal() and n[0] in "45"), 502)
        message = fields.get("message") or fields.get("detail") or error
        if message and not isinstance(message, str):
            message = dumps(message).decode()
        cause = f"The upstream reported an error with status {status}"
        failure = cls(status, message or cause, cause=cause, fields=fields)
        failure.upstream_words = failure.message
        if fields.get("type") == _FULL_TYPE or fields.get("code") == _FULL_CODE or _FULL_WORDS.search(failure.message):
            failure.is_full_context, failure.cause = True, "The model's context is full"
            failure.message = f"{_too_long(fields, failure.message)} {failure.message}"
        return failure


def _too_long(fields: Json, message: str) -> str:
    """The wordings by which Claude Code, Copilot and others know that they must compact (rule M4)."""
    tokens, most = fields.get("n_prompt_tokens"), fields.get("n_ctx")
    if type(most) is not int or most < 1:
        tokens, most = ((found := pattern.search(message)) and found[1] for pattern in (_TOKENS_ASKED, _MOST_TOKENS))
    is_over = most and str(tokens).isdecimal() and int(str(tokens)) >= int(most)  # else the output limit is to blame
    counts = f": {tokens} tokens > {most} maximum" if is_over else ""
    limit = f"is {most} tokens" if most else "is exceeded"
    return f"prompt is too long{counts}. This model's maximum context length {limit}."
