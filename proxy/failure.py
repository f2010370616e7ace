"""The one way a request goes wrong, whoever is at fault."""

from collections.abc import Iterable
from typing import Any, Self

from proxy.error_patterns import FULL_CONTEXT, PROMPT_AND_OUTPUT_TOO_LONG, UNPARSED_OUTPUT
from proxy.jsonio import Json, dig, dumps, loads

_FULL_TYPE, _FULL_CODE = "exceed_context_size_error", "context_length_exceeded"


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
        self.is_crowded_out = False  # of a context that it shared with other requests
        self.output_room: dict[str, int] | None = None  # its counts, if only the output limit is too large
        self.raw_report: bytes | None = None  # the body of an upstream's error response, for a recording
        self.upstream_words: str | None = None  # for the inspector, like `message` never for the log

    @property
    def is_about_output(self) -> bool:
        """The server could not parse what the model wrote."""
        return UNPARSED_OUTPUT.is_in(self.message)

    def as_crowded_out(self) -> "Failure":
        """The same failure, in words at which clients try again and do not compact."""
        message = "The upstream is overloaded: too many long requests ran at once. Try again"
        failure = Failure(503, message, headers=[("Retry-After", "1")])
        failure.is_crowded_out = True
        failure.raw_report = self.raw_report
        failure.upstream_words = self.upstream_words
        return failure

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
        raw_report = report if isinstance(report, bytes) else None
        if isinstance(report, bytes):
            try:
                report = loads(report[5:].partition(b"\n")[0] if report.startswith(b"data:") else report)
            except ValueError:
                report = report.decode(errors="replace").strip()[:2000]
        error = dig(report, "error") or report
        fields = error if isinstance(error, dict) else {}
        has_status = status is not None
        if status is None:
            named = (str(dig(place, key)) for place in (error, report) for key in ("status_code", "code"))
            status = next((int(n) for n in named if len(n) == 3 and n.isdecimal() and n[0] in "45"), 502)
        message = fields.get("message") or fields.get("detail") or error
        if message and not isinstance(message, str):
            message = dumps(message).decode()
        cause = f"The upstream reported an error with status {status}"
        failure = cls(status, message or cause, cause=cause, fields=fields)
        failure.upstream_words, failure.raw_report = failure.message, raw_report
        too_much_output = PROMPT_AND_OUTPUT_TOO_LONG.counts_in(failure.message)
        if too_much_output and too_much_output.get("prompt", 0) < too_much_output["context"]:
            failure.output_room, counts = too_much_output, None
        else:
            counts = too_much_output or _full_context(fields, failure.message)
        if counts is not None:
            failure.is_full_context, failure.cause = True, "The model's context is full"
            failure.message = f"{_too_long(counts)} {failure.message}"
        if (failure.output_room or failure.is_full_context) and status == 502 and not has_status:
            failure.status = 400  # it came under 200
        return failure


def _full_context(fields: Json, message: str) -> dict[str, int] | None:
    """None if the error is another; else the counts that it names."""
    counts = FULL_CONTEXT.counts_in(message)
    if counts is None and fields.get("type") != _FULL_TYPE and fields.get("code") != _FULL_CODE:
        return None
    in_fields = {"prompt": fields.get("n_prompt_tokens"), "context": fields.get("n_ctx")}
    return (counts or {}) | {name: count for name, count in in_fields.items() if type(count) is int and count > 0}


def _too_long(counts: dict[str, int]) -> str:
    """The wordings by which Claude Code, Copilot and others know that they must compact."""
    tokens, most = counts.get("prompt", 0), counts.get("context")
    both = f": {tokens} tokens > {most} maximum" if most and tokens >= most else ""
    limit = f"is {most} tokens" if most else "is exceeded"
    return f"prompt is too long{both}. This model's maximum context length {limit}."
