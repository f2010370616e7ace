"""Finds the model that a relayed request names, and reads no more of its body than that takes.

The name chooses the upstream, and may have to be replaced. But a body may be a long recording, which is better passed
on as it arrives. The model *matters* if there are several upstreams, or the config renames models.

    The body                                         What is read beforehand
    -----------------------------------------------  ------------------------------------------------------
    Comes with a key that is limited to some models  All, so that it can name no second model
    Is known to be under 64 KiB                      All
    Is JSON, and there are several servers           All
    May be JSON, and the model matters               All
    Is a multipart form, and the model matters       Up to the model if that comes early, and otherwise all
    Is anything else                                 Nothing
"""

from typing import NamedTuple

from proxy.server import limited_keys
from proxy.server.client_request import ClientRequest
from proxy.wire.model_mention import FORM, ModelMention

_ALWAYS_READ_BYTES = 2**16


class FoundModel(NamedTuple):
    """Where a request names its model, and whether the search has left some of its body with the client."""

    mention: ModelMention
    has_unread_body: bool = False


async def find_model(request: ClientRequest) -> FoundModel:
    """Reads as much of the body as the table above says, and returns the model's mention."""
    http = request.http
    config = request.config
    if request.has_limited_key:
        return FoundModel(await _only_model_named(request))
    if not http.body_exists or request.body.as_sent is not None:
        return FoundModel(_mention(request, request.body.as_sent))
    is_small = (http.content_length or _ALWAYS_READ_BYTES) < _ALWAYS_READ_BYTES
    model_matters = len(config.upstreams) > 1 or request.router.renames_models
    if model_matters and http.content_type == FORM and not is_small:
        return await _find_in_large_form(request)
    is_json = http.content_type == "application/json"
    may_be_json = is_json or http.content_type == "application/x-www-form-urlencoded"  # the type of `curl -d`
    may_go_elsewhere = is_json and len(config.servers) > 1  # only a body that was kept can be sent a second time
    needs_the_name = model_matters and may_be_json
    if is_small or may_go_elsewhere or needs_the_name:
        return FoundModel(_mention(request, await request.body.read()))
    return FoundModel(_mention(request, None), has_unread_body=True)


def _mention(request: ClientRequest, data: bytes | None) -> ModelMention:
    return ModelMention(request.target.relayed, data, content_type=request.http.content_type)


async def _find_in_large_form(request: ClientRequest) -> FoundModel:
    """Reads a form until it names its model. Past its beginning, it is read whole and searched only once more."""
    data = bytearray()
    while chunk := await request.body.next_chunk():
        is_at_beginning = len(data) < _ALWAYS_READ_BYTES
        data += chunk
        if is_at_beginning:
            mention = _mention(request, bytes(data))
            if mention.name:
                return FoundModel(mention, has_unread_body=True)
    return FoundModel(_mention(request, bytes(data)))


async def _only_model_named(request: ClientRequest) -> ModelMention:
    """Returns the mention for a key that is limited to some models. Raises 403 if the body may name a second one."""
    http = request.http
    target = request.target.relayed
    if http.method != "POST":
        return ModelMention(target, None, "")
    if http.content_type == FORM and limited_keys.takes_a_form(request.path):
        data = await request.body.read()
        mention = ModelMention(target, data, FORM)
        limited_keys.check_form(data, http.headers["Content-Type"], mention.name)
        return mention
    return ModelMention(target, (await request.body.json()).encode(), "application/json")
