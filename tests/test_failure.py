"""Each server's errors are understood, in the words that its source has."""

import pytest
from aiohttp import web

from proxy.failure import Failure
from tests.support import DONE, STREAM, chat, event, stream

MOST = "This model's maximum context length is 100 tokens"
OVER = "prompt is too long: 120 tokens > 100 maximum. "


@pytest.mark.parametrize(
    ("words", "beginning"),
    [
        pytest.param(f"{MOST}. However, you requested 120 tokens", OVER, id="one total"),
        pytest.param(
            f"{MOST}. However, you requested 130 tokens (120 in the messages, 10 in the completion)",
            OVER,
            id="messages and completion",
        ),
        pytest.param(
            f"{MOST}. However, you requested 0 output tokens and your prompt contains at least 120 input tokens",
            OVER,
            id="at least so many",
        ),
        pytest.param(
            f"'max_tokens' is too large: 9. {MOST} and your request has 120 input tokens",
            OVER,
            id="max_tokens is blamed",
        ),
        pytest.param("The decoder prompt (length 120) is longer than the maximum model length of 100", OVER, id="vLLM"),
        pytest.param(
            "Prompt does not fit in the context window: 120 tokens, the context length is 100", OVER, id="FastFlowLM"
        ),
        pytest.param(
            "Mediapipe failed: Number of prompt tokens: 120 exceeds model max length: 100", OVER, id="OpenVINO"
        ),
        pytest.param("Input length exceeds pipeline capabilities: 120 > 100", OVER, id="OpenVINO's pipeline"),
        pytest.param("The prompt is greater than the context length (n_keep: 120>= n_ctx: 100)", OVER, id="LM Studio"),
        pytest.param(
            '{"error": {"message": "request (120 tokens) exceeds the available context size (100 tokens)"}}',
            OVER,
            id="llama-server",
        ),
        pytest.param(
            "The model is loaded with context length of only 100 tokens",
            f"prompt is too long. {MOST}. ",
            id="only the context's size",
        ),
        pytest.param("Max length reached!", "prompt is too long. ", id="max length, no counts"),
        pytest.param(
            "Input length exceeds the maximum allowed length", "prompt is too long. ", id="input length, no counts"
        ),
        pytest.param(
            "the prompt is longer than the context length currently available",
            "prompt is too long. ",
            id="Ollama, no counts",
        ),
    ],
)
def test_a_full_context_gets_the_words_that_clients_know_and_only_true_numbers(words, beginning):
    failure = Failure.reported({"error": words}, 422)
    assert failure.message.startswith(beginning) and failure.message.endswith(words) and failure.status == 422


async def test_a_full_context_under_status_200_is_a_400(serve, upstream):
    upstream.script = [event({"error": {"message": "Max length reached!", "type": "model_error"}}), DONE]
    got = await chat(await serve())
    assert got.status == 400 and got.error.startswith("prompt is too long")


@pytest.mark.parametrize(
    ("words", "lowered"),
    [
        pytest.param(
            f"'max_tokens' is too large: 500. {MOST} and your request has 30 input tokens",
            70,
            id="max_tokens is blamed",
        ),
        pytest.param(
            f"{MOST}. However, you requested 530 tokens (30 in the messages, 500 in the completion)",
            70,
            id="messages and completion",
        ),
        pytest.param(
            "Number of prompt tokens: 30 + max tokens value: 500 exceeds model max length: 100", 70, id="OpenVINO"
        ),
        pytest.param(
            f"{MOST}. However, you requested 90 output tokens and your prompt contains at least 11 input tokens",
            None,
            id="only the prompt's least size",
        ),
        pytest.param("max_tokens=500 cannot be greater than max_model_len=100", None, id="no size of the prompt"),
    ],
)
async def test_an_output_limit_that_is_too_large_is_lowered(serve, upstream, words, lowered):
    upstream.script = lambda body: (
        web.Response(status=400, text=words) if body.get("max_tokens", 0) > 70 else stream("a")
    )
    assert (await chat(await serve(), STREAM | {"max_tokens": 500})).content == "a"
    assert [body.get("max_tokens") for body in upstream.bodies] == [500, lowered]
    unmended = await chat(await serve(defaults={"mend_requests": False}), STREAM | {"max_tokens": 500})
    assert (unmended.status, unmended.error) == (400, words)


NO_KWARGS = "chat_template is not supported for Mistral tokenizers."
NO_BUDGET = "A budget is set but reasoning_config is not configured"
ARRAY = {"tools": [{"function": {"name": "f", "parameters": {"properties": {"a": {"type": "array"}}}}}]}


@pytest.mark.parametrize(
    ("fields", "words", "offending"),
    [
        pytest.param({"think": False}, NO_KWARGS, "chat_template_kwargs", id="kwargs from think"),
        pytest.param(
            {"chat_template_kwargs": {"own": 1}}, NO_KWARGS, "chat_template_kwargs", id="the client's own kwargs"
        ),
        pytest.param({"reasoning_effort": "high"}, '"m" does not support thinking', "reasoning_effort", id="an effort"),
        pytest.param(
            {"reasoning": {"enabled": True, "effort": "high"}},
            '"m" does not support thinking',
            "high",
            id="a nested effort",
        ),
        pytest.param({"thinking_budget_tokens": 9}, NO_BUDGET, "thinking_token_budget", id="llama-server's budget"),
        pytest.param({"thinking_token_budget": 9}, NO_BUDGET, "thinking_token_budget", id="vLLM's budget"),
        pytest.param(ARRAY, "Invalid schema", "'array'}", id="an array's schema"),
        pytest.param(
            {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]},
            "Not a string",
            "'text'",
            id="content in parts",
        ),
    ],
)
async def test_what_a_server_refuses_in_words_of_its_own_is_mended(serve, upstream, fields, words, offending):
    upstream.script = lambda body: web.Response(status=400, text=words) if offending in str(body) else stream("a")
    assert (await chat(await serve(), STREAM | fields)).content == "a" and len(upstream.bodies) > 1


async def test_openrouters_switch(serve, upstream):
    await chat(await serve(), STREAM | {"reasoning": {"enabled": False}})
    assert upstream.bodies[0]["chat_template_kwargs"]["enable_thinking"] is False
