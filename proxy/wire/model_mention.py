"""Finds and changes the model's name in a relayed request: in a JSON body, in a form's field, or in the query."""

import contextlib
import re
from urllib.parse import quote, unquote_plus

from proxy.failure import Failure
from proxy.wire.body import Body

FORM = "multipart/form-data"
_IN_QUERY = re.compile(r"(?<=[?&]model=)[^&]*")
_IN_FORM = re.compile(rb'form-data; name="?model"?\r\n(?:[^\r\n]{1,200}\r\n){0,4}\r\n([^\r\n]{1,4096})\r\n--')


class ModelMention:
    """The place where one relayed request names its model, so that it can be routed, and renamed for an upstream.

    `name` is that model, or "" if there is none; the body's beats the query's. `data` is as much of the body as has
    been read.
    """

    def __init__(self, target: str, data: bytes | None, content_type: str) -> None:
        self._target = target
        self.data = data
        self._json: Body | None = None
        self._in_form = _IN_FORM.search(data) if data and content_type == FORM else None
        self._in_query = _IN_QUERY.search(target, target.find("?")) if "?" in target else None
        in_body = self._in_form[1].decode(errors="replace") if self._in_form else ""
        if data and content_type != FORM:
            with contextlib.suppress(Failure):
                body = Body(data)
                in_body = body.model
                if in_body:
                    self._json = body
        self.name = in_body or (unquote_plus(self._in_query[0]) if self._in_query else "")

    @property
    def is_in_a_form(self) -> bool:
        return self._in_form is not None

    def renamed(self, name: str) -> tuple[str, bytes | None]:
        """Returns the target and the body with this name for the model. Under the same name, both keep their bytes."""
        target = self._target
        data = self.data
        if name == self.name:
            return target, data
        if self._json:
            self._json.replace("model", name)
            data = self._json.encode()
        elif data and self._in_form:
            data = data[: self._in_form.start(1)] + name.encode() + data[self._in_form.end(1) :]
        if self._in_query and unquote_plus(self._in_query[0]) == self.name:
            target = target[: self._in_query.start()] + quote(name, safe="") + target[self._in_query.end() :]
        return target, data
