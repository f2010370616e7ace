"""Reads each API's reply as its clients do, holding a stream to the order of events that they need."""

import json
from types import SimpleNamespace

from tests.support import CHAT, HI, READ_TOOL, read

MESSAGES, RESPONSES, OLLAMA = "/v1/messages", "/v1/responses", "/api/chat"
SCHEMA = READ_TOOL["function"]["parameters"]
QUESTIONS = {CHAT: HI, OLLAMA: HI, MESSAGES: HI, RESPONSES: {"model": "m", "input": "Hi"}}
TOOLS = {
    CHAT: [READ_TOOL],
    OLLAMA: [READ_TOOL],
    MESSAGES: [{"name": "read", "input_schema": SCHEMA}],
    RESPONSES: [{"type": "function", "name": "read", "parameters": SCHEMA}],
}


def named_events(data):
    events = []
    for block in data.decode().split("\n\n")[:-1]:
        name, payload = block.split("\n")
        events.append(json.loads(payload.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def message_of(data):
    if data.startswith(b"{"):
        return json.loads(data)
    first, *events = [event for event in named_events(data) if event["type"] != "ping"]
    message, is_open, text = first["message"], False, ""
    for event in events:
        kind = event["type"].removeprefix("content_block_")
        assert is_open == (kind in ("delta", "stop")) or kind == "error"
        if kind == "start":
            message["content"].append(event["content_block"])
            is_open, text = True, ""
        elif kind == "delta":
            delta, block = event["delta"], message["content"][-1]
            text += delta.get("partial_json", "")
            block |= {key: block[key] + delta[key] for key in ("text", "thinking", "signature") if key in delta}
        elif kind == "stop":
            is_open = False
            message["content"][-1] |= {"input": json.loads(text)} if text else {}
        elif kind == "message_delta":
            message |= event["delta"] | {"usage": event["usage"]}
        assert event.get("index", len(message["content"]) - 1) == len(message["content"]) - 1
    assert events[-1]["type"] in ("message_stop", "error")
    return message | {"error": events[-1].get("error")}


def response_of(data):
    if data.startswith(b"{"):
        return json.loads(data)
    events = named_events(data)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[0]["type"] == "response.created" and events[-1]["type"] in (
        "response.completed",
        "response.incomplete",
        "response.failed",
    )
    response = events[-1]["response"]
    assert response["id"] == events[0]["response"]["id"]
    done = [item for item in response["output"] if item["status"] == "completed" or "call_id" not in item]
    assert done == [event["item"] for event in events if event["type"] == "response.output_item.done"]
    for index, item in enumerate(response["output"]):
        deltas = [one for one in events if one["type"].endswith(".delta") and one["output_index"] == index]
        deltas = [one for one in deltas if "summary" not in one["type"]]
        whole = item["content"][0]["text"] if "content" in item else item.get("input", item.get("arguments"))
        assert (
            item["type"] in ("tool_search_call", "apply_patch_call", "shell_call")
            or "".join(one["delta"] for one in deltas) == whole
        )
    return response


def essence(path, data):
    """The reasoning, the answer, the calls and any error, whatever the API."""
    got = SimpleNamespace(reasoning="", content="", calls=[], error=None)
    if path == CHAT:
        got = read(data)
        got.calls = [[name, json.loads(arguments or "{}")] for name, arguments in got.calls]
    elif path == OLLAMA:
        lines = [json.loads(line) for line in data.split(b"\n") if line]
        got.error = lines[-1].get("error")
        assert got.error or lines[-1]["done"]
        for message in (line["message"] for line in lines if "message" in line):
            got.reasoning += message.get("thinking", "")
            got.content += message["content"]
            got.calls += [
                [one["function"]["name"], one["function"]["arguments"]] for one in message.get("tool_calls", ())
            ]
    elif path == MESSAGES:
        message = message_of(data)
        got.error = (message.get("error") or {}).get("message")
        for block in message.get("content", ()):
            got.reasoning += block.get("thinking", "")
            got.content += block.get("text", "")
            got.calls += [[block["name"], block["input"]]] if "name" in block else []
    else:
        response = response_of(data)
        got.error = (response.get("error") or {}).get("message")
        for item in response.get("output", ()):
            got.reasoning += item["summary"][0]["text"] if item["type"] == "reasoning" else ""
            got.content += item["content"][0]["text"] if item["type"] == "message" else ""
            got.calls += [[item["name"], json.loads(item["arguments"] or "{}")]] if "name" in item else []
    return got.reasoning, got.content, got.calls, got.error
