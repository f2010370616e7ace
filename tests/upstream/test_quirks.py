"""What particular servers and clients need, each as a script of what was seen or read."""

from functools import partial

import pytest
from aiohttp import web

from tests.apis.reading import MESSAGES, OLLAMA
from tests.server.test_probing import THINKS, from_llama_server, llama_servers_list
from tests.support import CHAT, DONE, HI, READ_TOOL, STREAM, chat, chunk, stream, think_proxy

COPILOT = {"X-Initiator": "user"}


def refusing_fields(*names):
    """As transformers does."""

    def answer(body):
        if unknown := set(names) & set(body):
            return web.json_response({"detail": f"Unexpected fields in the request: {unknown}"}, status=422)
        return stream("Hi")

    return answer


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (MESSAGES, {"top_k": 5, "thinking": {"type": "enabled", "budget_tokens": 2000}}),
        (OLLAMA, {"options": {"top_k": 5, "repeat_penalty": 1.1}}),
    ],
    ids=["Messages", "Ollama"],
)
async def test_a_refused_field_of_a_translation_is_dropped(serve, upstream, path, fields):
    upstream.script = refusing_fields("thinking_budget_tokens", "top_k", "repetition_penalty")
    assert (await (await serve()).post(path, json=HI | fields)).status == 200


async def test_a_refused_field_of_the_clients_own_chat_is_its_to_drop(serve, upstream):
    upstream.script = refusing_fields("top_k")
    assert (await chat(await serve(), HI | {"top_k": 5})).status == 422


@pytest.mark.parametrize(
    "words", ["The prompt has 900 tokens, but the model takes at most 512", "prompt longer than the context"]
)
async def test_further_words_for_a_full_context(serve, upstream, words):
    upstream.script = web.json_response({"detail": words}, status=400)
    assert (await chat(await serve())).error.startswith("prompt is too long")


async def test_1bits_refusal_of_tools_brings_them_as_text(serve, upstream):
    refusal = web.json_response({"error": "`tools` could not be honoured on the NPU route"}, status=400)
    upstream.script = lambda body: refusal if "tools" in body else stream("Hi")
    assert (await chat(await serve(), STREAM | {"tools": [READ_TOOL]})).content == "Hi"


async def test_mlx_lm_is_sent_no_stop_string(serve, upstream):
    """The first request goes by the list's header, and the second by the first reply's."""
    header = {"Server": "BaseHTTP/0.6 Python/3.11"}

    async def its_list(request):
        return web.json_response({"data": [{"id": "m"}]}, headers=header)

    upstream.pages["/v1/models"] = its_list
    upstream.stream_headers |= header
    upstream.script = stream("The capital of France is")
    client = await serve()
    for _ in range(2):
        assert (await chat(client, STREAM | {"stop": "France"})).content == "The capital of "
    assert ["stop" in body for body in upstream.bodies] == [False, False]


@pytest.mark.parametrize(
    ("owner", "is_cut"),
    [pytest.param("me", True, id="llama-cpp-python"), pytest.param("another", False, id="another server")],
)
async def test_llama_cpp_pythons_stream_with_no_finish_was_interrupted(serve, upstream, owner, is_cut):
    upstream.pages["/v1/models"] = {"data": [{"id": "m", "owned_by": owner, "permissions": []}]}
    client = await serve()
    assert (await chat(client)).error is None
    upstream.script = [chunk("The capital"), DONE]
    got = await chat(client)
    assert (got.content, "--interrupt_requests false" in (got.error or "")) == ("The capital", is_cut)


@pytest.mark.parametrize("is_alone", [pytest.param(True, id="alone"), pytest.param(False, id="one of two")])
@pytest.mark.parametrize(
    ("owner", "renewals"),
    [pytest.param("me", 0, id="llama-cpp-python"), pytest.param("another", 1, id="another server")],
)
async def test_an_old_list_is_not_renewed_beside_a_reply_that_this_would_interrupt(
    serve, upstream, new_upstream, owner, renewals, is_alone
):
    upstream.pages["/v1/models"] = {"data": [{"id": "mine", "owned_by": owner, "permissions": []}]}
    others = {} if is_alone else {"other": (await new_upstream()).url}
    client = await serve(upstreams={"main": upstream.url} | others)
    question = STREAM | {"model": "mine"}
    await chat(client, question)
    for listing in client.proxy.upstreams.catalog._listings.values():
        listing.asked -= 60
    upstream.requests.clear()
    upstream.script = [0.2, *stream("Hi")]  # time for a renewal to arrive
    assert (await chat(client, question)).content == "Hi"
    assert [request.target for request in upstream.requests].count("/v1/models") == renewals


@pytest.mark.parametrize("is_refused", [pytest.param(False, id="accepted"), pytest.param(True, id="refused")])
async def test_the_newer_name_of_the_output_limit_is_repeated_in_the_older(serve, upstream, is_refused):
    upstream.script = refusing_fields("max_tokens") if is_refused else stream("Hi")
    assert (await chat(await serve(), STREAM | {"max_completion_tokens": 50})).content == "Hi"
    assert [body.get("max_tokens") for body in upstream.bodies] == ([50, None] if is_refused else [50])


@pytest.mark.parametrize(
    ("effort", "kwargs"),
    [
        pytest.param("low", {"reasoning_effort": "low"}, id="low is passed on"),
        pytest.param("none", {}, id="none is left out"),
    ],
)
async def test_an_effort_reaches_any_servers_template(serve, upstream, effort, kwargs):
    await chat(await serve(), STREAM | {"reasoning_effort": effort})
    sent = upstream.bodies[0]["chat_template_kwargs"]
    assert {key: sent[key] for key in sent if key == "reasoning_effort"} == kwargs


async def test_llama_servers_budget_ends_with_a_sentence(serve, upstream):
    upstream.pages |= {"/v1/models": llama_servers_list, "/props": partial(from_llama_server, {})}
    await chat(await serve(), STREAM | {"thinking_budget_tokens": 100})
    assert "thought enough" in upstream.bodies[0]["reasoning_budget_message"]


async def test_llama_server_that_wants_a_key_is_not_shown_as_well(upstream):
    async def locked(request):
        return web.json_response({"error": {"message": "Invalid API Key"}}, status=401)

    upstream.pages |= {"/v1/models": llama_servers_list, "/props": locked}
    result = await think_proxy("check", "--upstream", upstream.url)
    assert result.returncode == 1 and "FAILED" in result.stdout and "api_key" in result.stdout


@pytest.mark.parametrize(
    ("thinks", "fields", "rules", "headers", "sent"),
    [
        pytest.param(True, {"temperature": 0}, {}, COPILOT, None, id="the CLI's"),
        pytest.param(True, {"temperature": 0.1}, {}, COPILOT, None, id="the editor's"),
        pytest.param(True, {"temperature": 0.4}, {}, COPILOT, 0.4, id="a user's"),
        pytest.param(True, {"temperature": 0}, {}, {}, 0, id="another client's"),
        pytest.param(False, {"temperature": 0}, {}, COPILOT, 0, id="a model that does not think"),
        pytest.param(True, {"temperature": 0, "reasoning_effort": "none"}, {}, COPILOT, 0, id="thinking off"),
        pytest.param(True, {"temperature": 0}, {"set": {"temperature": 0}}, COPILOT, 0, id="set by the config"),
        pytest.param(True, {"temperature": 0}, {"default": {"temperature": 0.6}}, COPILOT, 0.6, id="its default"),
    ],
)
async def test_copilots_fixed_temperature(serve, upstream, thinks, fields, rules, headers, sent):
    if thinks:
        upstream.script = upstream.probe_script = THINKS
    await chat(await serve(defaults={"request": rules}), STREAM | fields, CHAT, headers=headers)
    assert upstream.bodies[0].get("temperature") == sent


@pytest.mark.parametrize(
    ("template", "sent"), [pytest.param("<think>", None, id="a think tag"), pytest.param("plain", 0, id="no think tag")]
)
async def test_on_llama_server_the_template_shows_whether_the_model_thinks(serve, upstream, template, sent):
    pages = {"/props": {"chat_template": template}, "/apply-template": {"prompt": "assistant\n"}}
    upstream.pages |= {path: partial(from_llama_server, page) for path, page in pages.items()}
    upstream.pages["/v1/models"] = llama_servers_list
    await chat(await serve(), STREAM | {"temperature": 0}, headers=COPILOT)
    assert (upstream.bodies[-1].get("temperature"), upstream.probes) == (sent, [])


async def test_a_probe_of_a_model_that_mlx_lm_serves_but_does_not_list_says_what_to_do(upstream):
    result = await think_proxy("check", "--probe", "--model", "unlisted", "--upstream", upstream.url)
    assert result.returncode == 1 and "state it under that upstream's `models`" in result.stdout
