"""What each kind of server can do. The rules ask for an ability, and never for a name, so a new server is a row here.

Two places tell which kind an upstream is: `server_named_by`, from a response's header, and `model_reports.py`, from
what it says about a model.
"""

from typing import Literal

from msgspec import Struct

ServerName = Literal["other", "llama-server", "ollama"]


class Server(Struct, frozen=True, kw_only=True):
    """The defaults are for a server of which only this is known: it has OpenAI's chat completions."""

    header: str | None = None  # how its responses' `Server` header begins

    # Thoughts
    splits_on_request: bool = False  # `reasoning_format: deepseek` has it send the thought in a field of its own
    continues_thoughts: bool = False  # it closes a thought that is sent back, and lets the model go on from there
    reads_effort_from_kwargs: bool = False

    # Calls and JSON
    holds_calls_to_a_grammar: bool = False  # so their names and types are right
    needs_own_format_fields: bool = False  # it ignores a `tool_choice` that names a tool, and a bare `json_object`

    # Text
    needs_stops_hidden_to_name_one: bool = False  # on chat, it does not say which stop string matched
    echoes_prefill: Literal["perhaps", "unless streamed", "never"] = "perhaps"
    has_infill: bool = False  # a route for the middle of a file, while its text completions ignore a suffix
    shows_prompts: bool = False  # at /apply-template, and counts their tokens at /tokenize

    # The context
    cuts_in_silence: bool = False  # a conversation that is too long for it
    usual_context: int = 32768  # tokens that are assumed where it reports none
    how_to_raise_context: str = "change the server's settings; on llama-server that is --ctx-size {tokens}"


SERVERS: dict[ServerName, Server] = {
    "other": Server(),
    "llama-server": Server(
        header="llama.cpp",
        splits_on_request=True,
        continues_thoughts=True,
        reads_effort_from_kwargs=True,
        holds_calls_to_a_grammar=True,
        needs_own_format_fields=True,
        needs_stops_hidden_to_name_one=True,
        echoes_prefill="unless streamed",
        has_infill=True,
        shows_prompts=True,
        how_to_raise_context="start llama-server with --kv-unified, if it has --parallel, and with --ctx-size {tokens}",
    ),
    "ollama": Server(
        echoes_prefill="never",
        cuts_in_silence=True,
        usual_context=4096,
        how_to_raise_context="start Ollama with OLLAMA_CONTEXT_LENGTH={tokens}",
    ),
}


def server_named_by(header: str) -> ServerName:
    """The kind that a response's `Server` header names. Some kinds, such as Ollama, send none."""
    for name, server in SERVERS.items():
        if server.header and header.startswith(server.header):
            return name
    return "other"
