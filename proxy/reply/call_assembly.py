"""Decides which tool call each streamed fragment belongs to, and numbers the calls from 0.

In OpenAI's format, a call's first fragment has its index, id and name, and the others have that index and more of the
arguments. Not every server keeps to that: FastFlowLM's indexes run on across requests, and others give each call index
0, or none. So the upstream's marks are only evidence. A fragment is written here as (index, id, name, arguments):

    Fragments                                   Calls           Since
    ------------------------------------------  --------------  ---------------------------------------------
    (17, x, f, {"a") (17, -, -, :1})            f{"a":1}        no name, and a known index
    (3, x, f, {"a") (4, x, -, :1})              f{"a":1}        no name and a new index, but a known id
    (0, x, f, ) (-, -, -, {"a":1})              f{"a":1}        no mark at all: the latest call goes on
    (-, -, f, {"a":) (-, -, f, 1})              f{"a":1}        the name is repeated amid the arguments
    (0, x, re, ) (0, -, ad, {})                 read{}          more of the name, before any arguments
    (0, x, f, {"a":1}) (0, y, g, {})            f{"a":1} g{}    a name with another id
    (0, x, f, {}) (0, x, f, {})                 f{} f{}         the same marks, but an object after a whole one
"""

import zlib

from msgspec import Struct

from proxy.jsonio import new_id
from proxy.reply.call_limits import ends_in_a_loop, too_many_calls
from proxy.reply.growing_call import GrowingCall
from proxy.text.calls.runs import MOST_CALLS
from proxy.text.pieces import Call


class CallNumbering(Struct):
    """The calls of one choice so far. `Blocks` has one for those that are sent, and `HeldCalls` one for the held."""

    watches_for_loops: bool = True
    calls: list[GrowingCall] = []
    _by_upstream_index: dict[int | str, GrowingCall] = {}
    _by_id: dict[str, GrowingCall] = {}
    is_looping: bool = False  # the latest calls are all the same

    def assign(self, fragment: Call, recovered: bool, has_other_fields: bool) -> GrowingCall | None:
        """Returns the call that the fragment continues or begins. The caller keeps or sends the arguments.

        It returns None for a fragment to drop: an empty one, or one that begins a call after a loop. A call that was
        `recovered` from text continues no other. A fragment that `has_other_fields` does not wait for more of the name,
        since those fields would be lost.
        """
        index = fragment.index if type(fragment.index) is int else str(fragment.index)
        call = self._by_upstream_index.get(index)
        if fragment.name or call is None or fragment.index is None:
            call = None if recovered else self._continued_call(fragment, call)
        if call is None:
            if not (fragment.name or fragment.arguments or fragment.id):
                return None
            if self.watches_for_loops:  # only now is it sure that the calls before this one have ended
                self.is_looping = ends_in_a_loop(self.calls)
                if self.is_looping:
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
        if call.name and not call.name_is_whole:
            call.name_is_whole = call.argument_fragments > 0 or has_other_fields
        call.checksum = zlib.crc32(fragment.arguments.encode(errors="replace"), call.checksum)
        if call.ends_in_brace and self.watches_for_loops:
            self.is_looping = ends_in_a_loop(self.calls)
        return call

    def _continued_call(self, fragment: Call, same_index: GrowingCall | None) -> GrowingCall | None:
        """Finds the call that a fragment continues, where the index alone does not say. None if it begins one."""
        if fragment.name:
            return same_index if same_index and same_index.is_continued_by(fragment) else None
        if fragment.id:
            return self._by_id.get(str(fragment.id)) or same_index
        return self.calls[-1] if self.calls else None

    def _new_call(self, fragment: Call) -> GrowingCall:
        """Adds a call. It keeps the upstream's id, unless that is missing, no string, or taken by an earlier call."""
        if len(self.calls) == MOST_CALLS:
            raise too_many_calls()
        id_is_usable = fragment.id and isinstance(fragment.id, str) and fragment.id not in self._by_id
        call = GrowingCall(len(self.calls), fragment.id if id_is_usable else new_id("call_"), fragment)
        self.calls.append(call)
        self._by_id[call.id] = call
        return call
