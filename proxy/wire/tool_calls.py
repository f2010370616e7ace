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
    parts: int = 0  # of its arguments
    closed: bool = False  # they end in a brace, so far

    def takes(self, name: str, upstream_id: Any, arguments: str) -> bool:
        """Whether a fragment that has a name belongs to this call. Some servers repeat the name on each."""
        if upstream_id and self.upstream_id and upstream_id != self.upstream_id:
            return False
        if self.name and name != self.name:
            return bool(self.upstream_id) and not self.parts  # more of the name
        opening = arguments.lstrip()[:1]
        if upstream_id and self.upstream_id:
            return not (self.closed and self.parts == 1 and opening == "{")
        return not (self.closed and opening in ("", "{"))


class CallNumbering:
    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._by_upstream_index: dict[str, _Call] = {}
        self._by_id: dict[str, _Call] = {}

    def __len__(self) -> int:
        return len(self._calls)

    def repair(self, fragment: Json, *, recovered: bool) -> Json | None:
        """The fragment as a client expects it, or None if it adds nothing. A recovered call is one of its own."""
        function = fragment.get("function") or {}
        if not isinstance(function, dict) or not isinstance(name := function.get("name") or "", str):
            raise Failure.unreadable("a tool call has no proper `function`")
        arguments = function.get("arguments")
        if not isinstance(arguments, str):
            arguments = "" if arguments is None else dumps(arguments).decode()
        index, upstream_id = fragment.get("index"), fragment.get("id")
        call = None if recovered else self._continued(index, upstream_id, name, arguments)
        out = {field: value for field, value in fragment.items() if field not in ("id", "type")}
        function = {field: value for field, value in function.items() if field != "name"} | {"arguments": arguments}
        if call is None:
            if not (name or arguments or upstream_id):
                return None
            if len(self) == _MAX_CALLS:
                raise Failure.unreadable(f"it has more than {_MAX_CALLS} tool calls")
            usable = upstream_id and isinstance(upstream_id, str) and upstream_id not in self._by_id
            out |= {"id": upstream_id if usable else new_id("call_"), "type": fragment.get("type") or "function"}
            call = self._by_upstream_index[str(index)] = self._by_id[out["id"]] = _Call(len(self), upstream_id)
            self._calls.append(call)
        if name and name != call.name:
            call.name = function["name"] = name
        if arguments.strip():
            call.parts, call.closed = call.parts + 1, arguments.rstrip().endswith("}")
        if not (arguments or "name" in function or "id" in out):
            return None
        return out | {"index": call.index, "function": function}

    def _continued(self, index: Any, upstream_id: Any, name: str, arguments: str) -> _Call | None:
        """The call that a fragment adds to: the one with its index, else with its id, else the latest."""
        by_index = self._by_upstream_index.get(str(index))
        if name:
            return by_index if by_index and by_index.takes(name, upstream_id, arguments) else None
        if by_index and index is not None:
            return by_index
        if upstream_id:
            return self._by_id.get(str(upstream_id)) or by_index
        return self._calls[-1] if self._calls else None
