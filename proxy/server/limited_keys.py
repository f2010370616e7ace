"""What a request may look like, if its key is limited to some `models`. `upstream/allowed_models.py` judges the model.

That judgement is worth nothing if the server reads another model's name out of the request than the proxy did. Servers
differ there: llama-swap takes a model from the path, Go's JSON reader takes `Model` for `model`, and mlx-lm loads a
`draft_model` too. So such a key gets only known routes, and what goes upstream names its model once.
"""

import re
from urllib.parse import parse_qs, quote, urlencode

from aiohttp import web

from proxy.failure import Failure
from proxy.server.paths import Target
from proxy.wire.body import Body

ABOUT_NO_MODEL = ("/health", "/v1/health")
_READS = re.compile(r"(/v1)?/health|/props|(/v1)?/models|/v1/models/.+|/api/(tags|ps|version)|/_proxy/models")
_RUNS_OR_COUNTS = re.compile(
    r"""(/v1)? /( chat/completions(/input_tokens)? | completions? | infill | responses(/input_tokens)?
                | messages(/count_tokens)? | embeddings? | rerank(ing)? | (de)?tokenize | apply-template
                | audio/(speech|transcriptions|translations) | images/(generations|edits) )
      | /api/(chat|generate|embed|embeddings|show)""",
    re.VERBOSE,
)
_TAKES_A_FORM = re.compile(r"(/v1)?/(audio/(transcriptions|translations)|images/edits)")
_FORM_TYPE = re.compile(r"""multipart/form-data; ?boundary=("?)([\w'()+,./:=?-]+)\1""", re.ASCII)
# The headers of one part of a form, such as: Content-Disposition: form-data; name="file"; filename="a.wav"
_PLAIN_FIELD = re.compile(
    rb"""\r\n (?: Content-Type: [^\r\n]* \r\n )?
        Content-Disposition:\ form-data;\ name=("?) (?P<name> [\w\[\]]+ ) \1
            (?: ;\ filename\*?= (?: "[^"\\\r\n]*" | [\w.%'-]+ ) )* \r\n
        (?: Content-(?:Type|Length): [^\r\n]* \r\n )* \r\n""",
    re.VERBOSE | re.IGNORECASE,
)
_NO_TIME = re.compile(r"[0.]+[a-z]*")  # as Ollama's `keep_alive`: 0, "0s"


def _manages_the_server() -> Failure:
    """Makes the refusal of a request that does more than use or list models."""
    return Failure(403, "This key is limited to some models. It can use them, count tokens and list them, and no more")


def checked_target(http: web.BaseRequest, target: Target) -> Target:
    """Gives the target in its plain spelling, with no query but that of /props. Raises 403 for any other route."""
    method = http.method
    if http.headers.get("Upgrade", "").lower() == "websocket":
        raise _manages_the_server()
    is_a_read = method in ("GET", "HEAD") and _READS.fullmatch(target.path)
    is_a_use = method == "POST" and _RUNS_OR_COUNTS.fullmatch(target.path)
    looks_for_ollama = method == "HEAD" and target.path == "/"
    if not (is_a_read or is_a_use or looks_for_ollama):
        raise _manages_the_server()
    plain = quote(target.path, safe="/:@")
    query = parse_qs(target.plain.partition("?")[2])
    kept = {name: values[0] for name, values in query.items() if name in ("model", "autoload")}
    if target.path == "/props" and kept:
        plain += "?" + urlencode(kept, quote_via=quote)
    return target._replace(plain=plain, relayed=plain)


def naming_one_model(body: Body) -> Body:
    """Gives the body written anew, so that a repeated `model` goes once. Raises 403 for another field about a model.

    Ollama's `keep_alive` is left out, since it unloads a model or pins it. A request for only that gets 403.
    """
    if _asks_only_to_unload(body):
        raise _manages_the_server()
    fields = body.without("keep_alive")
    if not body.model:
        fields.pop("model", None)  # an empty one would hide the config's default
    for name in fields:
        if name != "model" and "model" in name.lower():
            raise Failure(403, f"This key is limited to some models, so it cannot send the field `{name[:100]}`")
    return Body(fields)


def _asks_only_to_unload(body: Body) -> bool:
    """Returns whether this is Ollama's way to unload a model: `{"model": "m", "keep_alive": 0}`, with no input."""
    if not _NO_TIME.fullmatch(str(body.get("keep_alive"))):
        return False
    return not (body.has_items("messages") or body.get("prompt") or body.get("input"))


def takes_a_form(path: str) -> bool:
    return _TAKES_A_FORM.fullmatch(path) is not None


def check_form(data: bytes, content_type: str, model: str) -> None:
    """Raises 403 unless the form is so plain that any server finds this model in it, and no other."""
    fields = _plain_fields(data, content_type)
    about_a_model = [(name, value) for name, value in fields if b"model" in name.lower()]
    mentions = data.count(b'name="model"') + data.count(b"name=model")  # one inside a file would be renamed instead
    if about_a_model != [(b"model", model.encode())] or mentions != 1:
        raise Failure(403, "This key is limited to some models, so its form must have one plain field `model`")


def _plain_fields(data: bytes, content_type: str) -> list[tuple[bytes, bytes]]:
    """Gives each field's name and value, or none at all if any header is of an unusual form."""
    if not (form_type := _FORM_TYPE.fullmatch(content_type)):
        return []
    preamble, *parts = data.split(b"--" + form_type[2].encode())
    if preamble or not parts or parts.pop().rstrip() != b"--":
        return []
    fields = []
    for part in parts:
        header = _PLAIN_FIELD.match(part)
        if not (header and part.endswith(b"\r\n")):
            return []
        fields.append((header["name"], part[header.end() : -2]))
    return fields
