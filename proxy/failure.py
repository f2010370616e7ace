"""The one way a request goes wrong, whoever is at fault."""

from collections.abc import Iterable
from typing import Any, Self

from proxy.error_patterns import FULL_CONTEXT, PROMPT_AND_OUTPUT_TOO_LONG, UNPARSED_OUTPUT
from proxy.jsonio import Json, dig, dumps, loads

# An error's `type` or `code` may tell of a full context, whatever its words.
_FULL_TYPE = "exceed_context_size_error"
_FULL_CODE = "context_length_exceeded"


class Failure(Exception):
    """An error with an HTTP status. Any layer raises it, and the client's API writes it in its own shape.

    `message` is for the client. `cause` is for the log, and never holds a prompt, a reply or a key. `fields` are the
    members of the error's JSON object, and `headers` are for the error's response.
    """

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
        """Whether the server could not parse what the model wrote, as with Ollama's `error parsing tool call`."""
        return UNPARSED_OUTPUT.is_in(self.message)

    def as_crowded_out(self) -> "Failure":
        """Rewords a full context that other requests shared, so that clients try again and do not compact."""
        message = "The upstream is overloaded: too many long requests ran at once. Try again"
        failure = Failure(503, message, headers=[("Retry-After", "1")])
        failure.is_crowded_out = True
        failure.raw_report = self.raw_report
        failure.upstream_words = self.upstream_words
        return failure

    @classmethod
    def bad_field(cls, name: str, problem: str) -> Self:
        """Makes the 400 for a field of the client's request. `problem` ends a sentence that begins with its name."""
        return cls(400, f"`{name}` {problem}", fields={"param": name})

    @classmethod
    def unreadable(cls, problem: str, data: bytes | None = None) -> Self:
        """Makes the 502 for a response that makes no sense. The start of `data` is kept for the inspector."""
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
        """Reads an upstream's own error, as bytes or as JSON. Without an HTTP `status`, the one that it names counts.

        These all give the message `busy`:

            {"error": {"message": "busy"}}      {"error": "busy"}      {"detail": "busy"}
            data: {"error": "busy"}             busy

        The message of a full context gets a beginning that clients know, before the upstream's own words.
        """
        raw_report = None
        if isinstance(report, bytes):
            raw_report = report
            report = _decoded(report)
        error = dig(report, "error") or report
        fields = error if isinstance(error, dict) else {}
        has_status = status is not None
        if status is None:
            status = _named_status(error, report)
        message = fields.get("message") or fields.get("detail") or error
        if message and not isinstance(message, str):
            message = dumps(message).decode()
        cause = f"The upstream reported an error with status {status}"
        failure = cls(status, message or cause, cause=cause, fields=fields)
        failure.upstream_words = failure.message
        failure.raw_report = raw_report
        failure._note_lack_of_room()
        is_too_long = failure.output_room or failure.is_full_context
        if is_too_long and status == 502 and not has_status:
            failure.status = 400  # it came under 200
        return failure

    def _note_lack_of_room(self) -> None:
        """Sets `output_room` if the error says that only the output limit is too large, or marks a full context."""
        too_much_output = PROMPT_AND_OUTPUT_TOO_LONG.counts_in(self.message)
        if too_much_output and too_much_output.get("prompt", 0) < too_much_output["context"]:
            self.output_room = too_much_output
            return
        counts = too_much_output or _full_context(self.fields, self.message)
        if counts is not None:
            self.is_full_context = True
            self.cause = "The model's context is full"
            self.message = f"{_too_long(counts)} {self.message}"


def _decoded(body: bytes) -> Any:
    """Reads an error's body as JSON, which may be in a first `data:` line, or else as text."""
    try:
        return loads(body[5:].partition(b"\n")[0] if body.startswith(b"data:") else body)
    except ValueError:
        return body.decode(errors="replace").strip()[:2000]


def _named_status(error: Any, report: Any) -> int:
    """Finds the 4xx or 5xx that an error names, as Lemonade's does in `error.status_code`. Without one it is 502."""
    for place in (error, report):
        for key in ("status_code", "code"):
            code = str(dig(place, key))
            if len(code) == 3 and code.isdecimal() and code[0] in "45":
                return int(code)
    return 502


def _full_context(fields: Json, message: str) -> dict[str, int] | None:
    """Gives the counts of tokens that a full context's error names, perhaps none. None for any other error."""
    counts = FULL_CONTEXT.counts_in(message)
    if counts is None and fields.get("type") != _FULL_TYPE and fields.get("code") != _FULL_CODE:
        return None
    in_fields = {"prompt": fields.get("n_prompt_tokens"), "context": fields.get("n_ctx")}
    return (counts or {}) | {name: count for name, count in in_fields.items() if type(count) is int and count > 0}


def _too_long(counts: dict[str, int]) -> str:
    """Words a full context so that Claude Code, Copilot and others know that they must compact.

    For example: `prompt is too long: 120 tokens > 100 maximum. This model's maximum context length is 100 tokens.`
    """
    tokens = counts.get("prompt", 0)
    most = counts.get("context")
    both = f": {tokens} tokens > {most} maximum" if most and tokens >= most else ""
    limit = f"is {most} tokens" if most else "is exceeded"
    return f"prompt is too long{both}. This model's maximum context length {limit}."
