"""One tool call whose fragments are still coming."""

from io import StringIO

from msgspec import Struct, field

from proxy.text.pieces import Call


class GrowingCall(Struct, eq=False, gc=False):
    """What is known of a call so far. `CallNumbering` makes and updates it; its caller fills `arguments`."""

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
        """Whether a fragment that has a name, and this call's index, is more of this call.

        A name need not begin a call: some servers repeat it on each fragment, and some send it in parts.
        `call_assembly.py` has examples.
        """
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
