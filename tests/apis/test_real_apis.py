"""Programs that were written for the real APIs do not notice the proxy."""

import json

import pytest

from tests.rewriting import rewrite, whole
from tests.support import DONE, READ_TOOL, chunk, event, events_of, stream

THOUGHT = stream("<think>abcdef</think>", "Hi")
TOOLS = [{"name": "read", "input_schema": READ_TOOL["function"]["parameters"]}]


def message(parts, **request):
    return json.loads(rewrite(parts, "/v1/messages", stream=False, **request))


@pytest.mark.parametrize(
    ("fields", "kinds"),
    [
        pytest.param({}, ["text"], id="not asked for"),
        pytest.param({"thinking": {"type": "disabled"}}, ["text"], id="disabled"),
        pytest.param({"thinking": {"type": "adaptive"}}, ["thinking", "text"], id="adaptive"),
        pytest.param({"tools": TOOLS}, ["thinking", "text"], id="tools declared"),
        pytest.param({"rules": {"reasoning_format": "deepseek"}}, ["thinking", "text"], id="set in the config"),
    ],
)
def test_a_thinking_block_comes_only_where_it_is_expected(fields, kinds):
    assert [block["type"] for block in message(THOUGHT, **fields)["content"]] == kinds


@pytest.mark.parametrize(
    ("written", "answer"),
    [
        pytest.param("It is Paris", " Paris", id="echoed"),
        pytest.param("<think>\n\n</think>\n\nIt is Paris", " Paris", id="echoed after an empty thought"),
        pytest.param(" Paris", " Paris", id="not echoed"),
        pytest.param("It", "It", id="ends inside the prefill"),
        pytest.param("It was", "It was", id="only begins like it"),
    ],
)
def test_a_prefill_is_not_echoed(written, answer):
    messages = [{"role": "user", "content": "Where?"}, {"role": "assistant", "content": "It is"}]
    for parts in (stream(written), stream(*written)):
        assert message(parts, messages=messages)["content"][0]["text"] == answer


@pytest.mark.parametrize(
    ("counted", "expected"),
    [({}, 20), ({"completion_tokens_details": {"reasoning_tokens": 7}}, 7)],
    ids=["estimated", "counted by the server"],
)
def test_reasoning_tokens(counted, expected):
    usage = event({"choices": [], "usage": {"prompt_tokens_details": {}, "completion_tokens": 40} | counted})
    parts = [chunk({"reasoning_content": "abcd"}), chunk("Four", "stop"), usage, DONE]
    assert events_of(rewrite(parts))[-1]["usage"]["completion_tokens_details"] == {"reasoning_tokens": expected}
    response = json.loads(rewrite(parts, "/v1/responses", stream=False))
    assert response["usage"]["output_tokens_details"] == {"reasoning_tokens": expected}


@pytest.mark.parametrize("reasoning_format", ["auto", "drop"])
def test_a_whole_reply_keeps_the_logprobs_of_its_answer(reasoning_format):
    tokens = ["<think>", "Paris", "</think>", "\n\n", "Par", "is"]
    logprobs = {"content": [{"token": token, "logprob": -n} for n, token in enumerate(tokens)]}
    reply = json.dumps({"choices": [{"message": {"content": "".join(tokens)}, "logprobs": logprobs}]}).encode()
    (choice,) = json.loads(rewrite([reply], stream=False, reasoning_format=reasoning_format))["choices"]
    assert choice["logprobs"]["content"] == logprobs["content"][4:]


def test_an_untouched_reply_keeps_its_bytes_and_a_rewritten_one_has_all_fields():
    choice = {"index": 0, "message": {"role": "assistant", "content": "Hi"}, "finish_reason": "stop"}
    reply = json.dumps(
        {"choices": [choice], "id": "c", "object": "chat.completion", "created": 1, "model": "m"}, indent=1
    )
    assert rewrite([reply.encode()], stream=False) == reply.encode()
    (choice,) = json.loads(rewrite([whole({"content": "<think>a</think>b"})], stream=False))["choices"]
    assert (choice["logprobs"], choice["message"]["refusal"], choice["message"]["annotations"]) == (None, None, [])


@pytest.mark.parametrize(
    "server", [{"server_name": "ollama"}, {"server_name": "llama-server"}], ids=["ollama", "llama-server"]
)
def test_where_no_echo_can_come_an_answer_may_begin_like_the_prefill(server):
    messages = [{"role": "user", "content": "Rows?"}, {"role": "assistant", "content": "["}]
    assert b'"text":"[1]]"' in rewrite(stream("[1]]"), "/v1/messages", messages=messages, capabilities=server)


def test_a_reply_with_no_answer_still_has_a_text_block():
    assert [block["text"] for block in message(stream("<think>a</think>"))["content"]] == [""]
