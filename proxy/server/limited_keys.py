"""What a request may look like, if its key is limited to some `models`. `upstream/allowed_models.py` judges the model.

That judgement is worth nothing if the server reads another model's name out of the request than the proxy did. Servers
differ there: llama-swap takes a model from the path, Go's JSON reader takes `Model` for `model`, and mlx-lm loads a
`draft_model` too. So such a key gets only known routes, and what goes upstream names its model once.
"""

import re
from urllib.parse import parse_qs, quote, urlencode

from proxy.failure import Failure
from proxy.server.paths import Target
from proxy.wire.body import Body

_READS = re.compile(r"/health|/props|(/v1)?/models|/v1/models/.+|/api/(tags|ps|version)|/_proxy/models")
_RUNS_OR_COUNTS = re.compile(
    r"""(/v1)? /( chat/completions(/input_tokens)? | completions? | infill | responses(/input_tokens)?
                | messages(/count_tokens)? | embeddings? | rerank(ing)? | (de)?tokenize | apply-template
                | audio/(speech|transcriptions|translations) | images/(generations|edits) )
      | /api/(chat|generate|embed|embeddings|show)""",
    re.VERBOSE,
)
_TAKES_A_FORM = re.compile(r"(/v1)?/(audio/(transcriptions|translations)|images/edits)")
_PART_HEADER = re.compile(rb"content-disposition", re.IGNORECASE)
_PLAIN_PART_HEADER = re.compile(
    rb'\r\nContent-Disposition: form-data; name="([\w\[\]]+)"(?:; filename="[^"\\\r\n]*")?\r\n(?![ \t])', re.IGNORECASE
)


def manages_the_server() -> Failure:
    return Failure(403, "This key is limited to some models. It can use them, count tokens and list them, and no more")


def checked_target(method: str, target: Target) -> Target:
    """Gives the target in its plain spelling, with no query but a GET's `model`. Raises 403 for any other route."""
    is_a_read = method in ("GET", "HEAD") and _READS.fullmatch(target.path)
    is_a_use = method == "POST" and _RUNS_OR_COUNTS.fullmatch(target.path)
    looks_for_ollama = method == "HEAD" and target.path == "/"
    if not (is_a_read or is_a_use or looks_for_ollama):
        raise manages_the_server()
    plain = quote(target.path, safe="/:@")
    query = parse_qs(target.plain.partition("?")[2])
    kept = {name: values[0] for name, values in query.items() if name in ("model", "autoload")}
    if is_a_read and kept:
        plain += "?" + urlencode(kept, quote_via=quote)
    return target._replace(plain=plain, relayed=plain)


def naming_one_model(body: Body) -> Body:
    """Gives the body written anew, so that a repeated `model` goes once. Raises 403 for another field about a model."""
    fields = body.without() if body.model else body.without("model")  # an empty one would hide the config's default
    for name in fields:
        if name != "model" and "model" in name.lower():
            raise Failure(403, f"This key is limited to some models, so it cannot send the field `{name[:100]}`")
    return Body(fields)


def takes_a_form(path: str) -> bool:
    return _TAKES_A_FORM.fullmatch(path) is not None


def check_form(data: bytes, model: str) -> None:
    """Raises 403 unless the form's fields have plain headers, and the only one about a model has this value."""
    headers = list(_PLAIN_PART_HEADER.finditer(data))
    is_plain = data.startswith(b"--") and len(headers) == len(_PART_HEADER.findall(data))
    about_a_model = [header for header in headers if b"model" in header[1].lower()]
    if not (is_plain and len(about_a_model) == 1 and _value_after(about_a_model[0], data) == model.encode()):
        raise Failure(403, "This key is limited to some models, so its form must have one plain field `model`")


def _value_after(header: re.Match[bytes], data: bytes) -> bytes | None:
    """The value of a field that is named exactly `model`, and has one line."""
    value = re.compile(rb"(?:[^\r\n]+\r\n){0,4}\r\n([^\r\n]+)\r\n--").match(data, header.end())
    return value[1] if value and header[1] == b"model" else None
