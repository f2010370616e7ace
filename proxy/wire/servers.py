"""What each kind of server can do. The rules ask for an ability, and never for a name, so a new server is a row here.

Two places tell which kind an upstream is: `server_named_by`, from a response's header, and `models.py` with
`model_reports.py`, from what it says about a model.
"""

from typing import Literal

from msgspec import Struct

ServerName = Literal["other", "llama-server", "ollama", "ollama-cloud", "mlx-lm", "llama-cpp-python"]


class Server(Struct, frozen=True, kw_only=True):
    """The defaults are for a server of which only this is known: it has OpenAI's chat completions."""

    header: str | None = None  # how its responses' `Server` header begins
    chat_api: Literal["openai", "ollama"] = "openai"  # in which it is spoken to
    lists_for_anyone: bool = False  # so only /props shows whether it wants a key
    how_to_stop_interruptions: str | None = None  # if another request has it end a stream, with [DONE] but no finish

    # Thoughts
    splits_on_request: bool = False  # `reasoning_format: deepseek` has it send the thought in a field of its own
    continues_thoughts: bool = False  # it closes a thought that is sent back, and lets the model go on from there
    ends_a_budget_with_words: bool = False  # those of `reasoning_budget_message`

    # Calls and JSON
    holds_calls_to_a_grammar: bool = False  # so their names and types are right
    needs_own_format_fields: bool = False  # it ignores a `tool_choice` that names a tool, and a bare `json_object`

    # Text
    needs_stops_hidden_to_name_one: bool = False  # on chat, it does not say which stop string matched
    misses_stop_strings: bool = False  # so it is sent none, and the proxy hangs up at one
    reads_max_completion_tokens: bool = False  # any other server is sent `max_tokens` too
    echoes_prefill: Literal["perhaps", "unless streamed", "never"] = "perhaps"
    has_infill: bool = False  # a route for the middle of a file, while its text completions ignore a suffix
    shows_prompts: bool = False  # at /apply-template, and counts their tokens at /tokenize

    # Images
    ignores_unseen_images: bool = False  # where another refuses them. A model that cannot see is then told nothing

    # The prompt cache
    keeps_prompt_cache: bool = False  # and costs no money, so it may be asked to read ahead
    shows_progress: bool = False  # while it reads a prompt: in the stream if it is asked to, and at /slots
    how_to_keep_caches_apart: str = "give the server a slot for each"
    how_to_cache_more: str = "give its prompt cache more room"

    # The context
    loads_as_asked: bool = False  # each request says with what context the model is loaded, and for how long
    usual_context: int = 32768  # tokens that are assumed where it reports none
    how_to_raise_context: str = "change the server's settings; on llama-server that is --ctx-size {tokens}"


SERVERS: dict[ServerName, Server] = {
    "other": Server(),
    "llama-server": Server(
        header="llama.cpp",
        lists_for_anyone=True,
        splits_on_request=True,
        continues_thoughts=True,
        ends_a_budget_with_words=True,
        holds_calls_to_a_grammar=True,
        needs_own_format_fields=True,
        needs_stops_hidden_to_name_one=True,
        reads_max_completion_tokens=True,
        echoes_prefill="unless streamed",
        has_infill=True,
        shows_prompts=True,
        keeps_prompt_cache=True,
        shows_progress=True,
        # On several slots the second flag sends each request to the idlest, so one conversation reads twice as much.
        how_to_keep_caches_apart="start llama-server with --parallel 1 --slot-prompt-similarity 0",
        how_to_cache_more="raise llama-server's --cache-ram, or add --parallel 1 if it has --slot-prompt-similarity 0",
        how_to_raise_context="start llama-server with --kv-unified, if it has --parallel, and with --ctx-size {tokens}",
    ),
    "ollama": Server(
        chat_api="ollama",
        echoes_prefill="never",
        ignores_unseen_images=True,
        keeps_prompt_cache=True,
        how_to_keep_caches_apart="start Ollama with OLLAMA_NUM_PARALLEL=2",
        how_to_cache_more="raise OLLAMA_KEEP_ALIVE, so that Ollama keeps the model loaded",
        loads_as_asked=True,
        usual_context=4096,
        how_to_raise_context="start Ollama with OLLAMA_CONTEXT_LENGTH={tokens}",
    ),
    "ollama-cloud": Server(chat_api="ollama"),  # a model that Ollama only passes on to its cloud
    # Version 0.32 deletes a stop string that begins inside a token, and goes on: "The capital of  is Paris."
    "mlx-lm": Server(header="BaseHTTP/", misses_stop_strings=True),
    "llama-cpp-python": Server(
        how_to_stop_interruptions="start llama-cpp-python with --interrupt_requests false",
        how_to_raise_context="start llama-cpp-python with --n_ctx {tokens}, and state that context in the config",
    ),
}


def server_named_by(header: str) -> ServerName:
    """The kind that a response's `Server` header names. Some kinds, such as Ollama, send none."""
    for name, server in SERVERS.items():
        if server.header and header.startswith(server.header):
            return name
    return "other"
