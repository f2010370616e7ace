"""The one way a request goes wrong, whoever is at fault."""

from collections.abc import Iterable
from typing import Any, Self

from proxy.jsonio import Json, dig, dumps, loads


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

    @classmethod
    def bad_field(cls, name: str, problem: str) -> Self:
        return cls(400, f"`{name}` {problem}", fields={"param": name})

    @classmethod
    def unreadable(cls, problem: str) -> Self:
        return cls(502, f"The upstream sent something that cannot be read: {problem}")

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
        return cls(status, message or cause, cause=cause, fields=fields)
