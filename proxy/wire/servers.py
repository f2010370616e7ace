"""Says what each kind of server can do. The rules ask for an ability, never for a name, so a new server is a row.

A server needs a row only if it differs from the defaults of `Server`. Any that is not recognised is "other".

To add one, say "acme", which sends the header `Server: acme/1.2`, and runs past stop strings:

1. Add "acme" to `ServerName`.
2. Add its row to `SERVERS`, with only what differs: `"acme": Server(header="acme/", misses_stop_strings=True)`.
3. Test it in tests/upstream/test_quirks.py. `test_mlx_lm_is_sent_no_stop_string` does just this for mlx-lm.
4. Tell its users in docs/backends.md. If its errors have words of their own, add them to error_patterns.py.

A row applies only once an upstream is recognised as that kind. `header` is enough if the server sends it with its
list of models and with each chat's reply. The list decides at first, and then the model's latest reply, since a switch
such as llama-swap writes the list itself. A server with no header of its own needs a line in one of the other places:

it is known by                            | in                                   | as is
------------------------------------------+--------------------------------------+----------------------
the `Server` header of its list and chats | `header` in its row; this beats both | llama-server, mlx-lm
an entry of /v1/models, by `owned_by`     | `server_that_lists` in models.py     | llama-cpp-python
an API of its own about models            | model_reports.py                     | Ollama

To add an ability, give `Server` a field whose default is what the proxy does for any server now, and set it in the row.
Then read it where the rule is, as `capabilities.server.FIELD`. The rules that change a request's fields are in
request/adapt.py. To see what a field does, search for its name.
"""

from typing import Literal

from msgspec import Struct

# The keys of SERVERS. Recordings store them, so a name must not change.
ServerName = Literal["other", "llama-server", "ollama", "ollama-cloud", "mlx-lm", "llama-cpp-python"]


class Server(Struct, frozen=True, kw_only=True):
    """The abilities and faults of one kind of server, whichever model it runs. A model's are its `Capabilities`.

    The defaults are for a server of which only this is known: it has OpenAI's chat completions. Each `how_to_` field is
    advice for the user, and ends a sentence, so it begins with a lowercase verb and has no full stop.
    """

    # The start of its responses' `Server` header, by which it is known. The case counts.
    header: str | None = None
    # The API in which it is asked. For "ollama", request/own_api.py translates each request.
    chat_api: Literal["openai", "ollama"] = "openai"
    # It lists its models without a key, so only /props shows whether it wants one.
    lists_for_anyone: bool = False
    # Set this if it ends a stream when another request comes, with [DONE] but no finish. Such a reply then fails with
    # "The upstream cut this reply short for another request. To stop that, ..."
    # Nor is its list of models renewed in the background, since that is another request.
    how_to_stop_interruptions: str | None = None
    # For how many seconds the proxy reads on, and discards, before it hangs up on a reply. Set this if a hang-up at the
    # wrong moment can block the server.
    hang_up_delay: float = 0

    # -- Thoughts

    # With `reasoning_format: deepseek` it sends the thought in a field of its own, so it is asked to.
    splits_on_request: bool = False
    # It closes a thought that is sent back, and lets the model go on from there. Others get a note in a new turn.
    continues_thoughts: bool = False
    # It ends a thought at its budget with the words of `reasoning_budget_message`, so it is sent a closing sentence.
    ends_a_budget_with_words: bool = False

    # -- Calls and JSON

    # It holds calls to a grammar, so their names and types are right.
    holds_calls_to_a_grammar: bool = False
    # It ignores a `tool_choice` that names a tool, and a bare `json_object`. So a request that was translated from
    # another API says both in llama-server's own way.
    needs_own_format_fields: bool = False

    # -- Text

    # On chat it does not say which stop string matched. So if the client must be told, the proxy does the stopping.
    needs_stops_hidden_to_name_one: bool = False
    # It does not always stop at a stop string. So it is sent none, and the proxy hangs up at one.
    misses_stop_strings: bool = False
    # It reads `max_completion_tokens`. Any other server is sent that limit as `max_tokens` too.
    reads_max_completion_tokens: bool = False
    # Whether its answer repeats a prefill, which is a last message of the assistant's. The proxy removes such an echo.
    echoes_prefill: Literal["perhaps", "unless streamed", "never"] = "perhaps"
    # It has /infill for the middle of a file, while its text completions ignore a suffix.
    has_infill: bool = False
    # It shows a chat's prompt at /apply-template and its tokens at /tokenize, so it is asked to count tokens.
    shows_prompts: bool = False

    # -- Images

    # It ignores an image that the model cannot see, where another refuses it. So a note takes the image's place.
    ignores_unseen_images: bool = False

    # -- The prompt cache

    # It keeps the prompts that it has read, and costs no money. So it may be asked to read ahead, and its cache misses
    # are explained.
    keeps_prompt_cache: bool = False
    # It shows how far it has read a prompt: in the stream, with `return_progress`, and at /slots.
    shows_progress: bool = False
    # This ends "Conversations take each other's cache. To keep them apart, ..."
    how_to_keep_caches_apart: str = "give the server a slot for each"
    # This ends "Nothing has changed, but the server has lost it. Unless it was restarted, ..."
    how_to_cache_more: str = "give its prompt cache more room"

    # -- The context

    # Each request says with what context the model is loaded, and for how long.
    loads_as_asked: bool = False
    # The size of the context, in tokens, that is assumed where it reports none.
    usual_context: int = 32768
    # The advice where a context is too small for an agent. {tokens} stands for the size that is wanted.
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
    # It is known by its own API about models: `with_ollamas_report` in model_reports.py.
    "ollama": Server(
        chat_api="ollama",
        # If version 0.24 has two tokens on their way at a hang-up, it never frees that slot, and later chats wait for
        # ever. That is likeliest at a reply's end, or with a backlog. The delay lets such a reply end, or catch up.
        hang_up_delay=0.2,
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
    # It is known by the entries of its list: `server_that_lists` in models.py.
    "llama-cpp-python": Server(
        how_to_stop_interruptions="start llama-cpp-python with --interrupt_requests false",
        how_to_raise_context="start llama-cpp-python with --n_ctx {tokens}, and state that context in the config",
    ),
}


def server_named_by(header: str) -> ServerName:
    """Returns the first kind whose `header` begins this `Server` header, or "other". Ollama, for one, sends none."""
    for name, server in SERVERS.items():
        if server.header and header.startswith(server.header):
            return name
    return "other"
