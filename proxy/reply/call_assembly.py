"""Puts tool calls together from their fragments, however the upstream marked those, and numbers them from 0."""

import zlib
from io import StringIO

from msgspec import Struct, field

from proxy.failure import Failure
from proxy.jsonio import new_id
from proxy.text.calls.runs import LOOP_LENGTH, MOST_CALLS
from proxy.text.pieces import Call


def too_many_calls() -> Failure:
    return Failure(502, f"The reply has more than {MOST_CALLS:,} tool calls, which is the most that one may have")


class GrowingCall(Struct, eq=False, gc=False):
    index: int
    id: str
    first_fragment: Call
    name: str = ""
    name_is_whole: bool = False  # some servers send it in parts, before the arguments
    arguments: StringIO = field(default_factory=StringIO)  # until its block ends
    argument_fragments: int = 0  # those that are not blank
    ends_in_brace: bool = False
    is_empty_object: bool = False  # so far
    checksum: int = 0  # of the arguments so far
    needs_repair: bool = True  # its arguments are blank so far, or begin as a JSON string

    def is_continued_by(self, fragment: Call) -> bool:
        """For a fragment that has a name. Some servers repeat the name on each, and some send it in parts."""
        upstream_id = self.first_fragment.id
        if fragment.id and upstream_id and fragment.id != upstream_id:
            return False
        if fragment.name != self.name and self.name:
            return bool(upstream_id) and not self.argument_fragments  # more of the name
        first_character = fragment.arguments.lstrip()[:1]
        if self.is_empty_object and first_character == "{" and fragment.arguments.strip() != "{}":
            return True  # it may have been a placeholder, so it must not run by itself
        if fragment.id and upstream_id:
            return not (self.ends_in_brace and self.argument_fragments == 1 and first_character == "{")
        return not (self.ends_in_brace and first_character in ("", "{"))


class CallNumbering(Struct):
    watches_for_loops: bool = True
    calls: list[GrowingCall] = []
    _by_upstream_index: dict[int | str, GrowingCall] = {}
    _by_id: dict[str, GrowingCall] = {}
    is_looping: bool = False  # the latest calls are all the same

    def assign(self, fragment: Call, recovered: bool, has_other_fields: bool) -> GrowingCall | None:
        """None for an empty fragment. A call that was recovered from text continues no other.

        If the fragment came with other fields, it does not wait for more of the name, since they would be lost.
        """
        index = fragment.index if type(fragment.index) is int else str(fragment.index)
        call = self._by_upstream_index.get(index)
        if fragment.name or call is None or fragment.index is None:
            call = None if recovered else self._continued_call(fragment, call)
        if call is None:
            if not (fragment.name or fragment.arguments or fragment.id):
                return None
            if self.watches_for_loops and self._ends_in_a_loop():  # of calls whose end could not be seen before
                return None
            call = self._by_upstream_index[index] = self._new_call(fragment)
        if fragment.name and fragment.name != call.name:
            call.name += fragment.name
        if arguments := fragment.arguments.rstrip():
            if not call.argument_fragments:
                call.needs_repair = arguments.lstrip()[0] == '"'
            call.is_empty_object = arguments == "{}" and not call.argument_fragments
            call.argument_fragments += 1
            call.ends_in_brace = arguments[-1] == "}"
        if not call.name_is_whole and call.name and (call.argument_fragments or has_other_fields):
            call.name_is_whole = True
        call.checksum = zlib.crc32(fragment.arguments.encode(errors="replace"), call.checksum)
        if call.ends_in_brace and self.watches_for_loops:
            self._ends_in_a_loop()
        return call

    def _ends_in_a_loop(self) -> bool:
        latest = self.calls[-LOOP_LENGTH:]
        self.is_looping = len(latest) == LOOP_LENGTH and len({(one.name, one.checksum) for one in latest}) == 1
        return self.is_looping

    def _continued_call(self, fragment: Call, same_index: GrowingCall | None) -> GrowingCall | None:
        """Where the index alone does not say: the call with the fragment's id, else the latest."""
        if fragment.name:
            return same_index if same_index and same_index.is_continued_by(fragment) else None
        if fragment.id:
            return self._by_id.get(str(fragment.id)) or same_index
        return self.calls[-1] if self.calls else None

    def _new_call(self, fragment: Call) -> GrowingCall:
        if len(self.calls) == MOST_CALLS:
            raise too_many_calls()
        id_is_usable = fragment.id and isinstance(fragment.id, str) and fragment.id not in self._by_id
        call = GrowingCall(len(self.calls), fragment.id if id_is_usable else new_id("call_"), fragment)
        self.calls.append(call)
        self._by_id[call.id] = call
        return call
