"""Numbers a choice's tool calls from 0 and gives each an id, however the upstream marked their fragments."""

import secrets
from dataclasses import dataclass
from typing import Any

from proxy.failure import Failure
from proxy.jsonio import Json, dumps

_MAX_CALLS = 4096


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


@dataclass(slots=True)
class _Call:
    index: int
    upstream_id: Any
    name: str = ""
    closed: bool = False  # its arguments so far end in a brace


class CallNumbering:
    def __init__(self) -> None:
        self._by_upstream_index: dict[str, _Call] = {}
        self._ids: set[str] = set()

    def __len__(self) -> int:
        return len(self._ids)

    def repair(self, fragment: Json, *, whole: bool = False) -> Json | None:
        """The fragment as a client expects it, or None if it adds nothing."""
        function = fragment.get("function") or {}
        if not isinstance(function, dict) or not isinstance(name := function.get("name") or "", str):
            raise Failure.unreadable("a tool call has no proper `function`")
        arguments = function.get("arguments")
        if not isinstance(arguments, str):
            arguments = "" if arguments is None else dumps(arguments).decode()
        key, upstream_id = str(fragment.get("index")), fragment.get("id")
        call = self._by_upstream_index.get(key)
        out = {field: value for field, value in fragment.items() if field not in ("id", "type")}
        function = {field: value for field, value in function.items() if field != "name"} | {"arguments": arguments}
        if whole or call is None or (name and _is_another(call, upstream_id, arguments)):
            if not (name or arguments or upstream_id):
                return None
            if len(self) == _MAX_CALLS:
                raise Failure.unreadable(f"it has more than {_MAX_CALLS} tool calls")
            call = self._by_upstream_index[key] = _Call(len(self), upstream_id)
            usable = upstream_id and isinstance(upstream_id, str) and upstream_id not in self._ids
            out |= {"id": upstream_id if usable else new_id("call_"), "type": fragment.get("type") or "function"}
            self._ids.add(out["id"])
        if name and name != call.name:
            call.name = function["name"] = name
        if arguments.strip():
            call.closed = arguments.rstrip().endswith("}")
        if not (arguments or "name" in function or "id" in out):
            return None
        return out | {"index": call.index, "function": function}


def _is_another(call: _Call, upstream_id: Any, arguments: str) -> bool:
    """Whether a fragment that has a name starts a new call under the same index."""
    if upstream_id and call.upstream_id:
        return bool(upstream_id != call.upstream_id)
    return call.closed and arguments.lstrip()[:1] in ("", "{")
