"""What servers' errors mean, by their words. To understand one more server, add its rows.

A pattern may capture token counts: the `prompt`, and the `context`.
"""

import re
from typing import Literal, NamedTuple

Meaning = Literal[
    "output_limit",  # the prompt fits, but not together with `max_tokens`
    "full_context",
    "unparsed_output",  # the server cannot parse what the model wrote
    "no_tools",  # at all; these patterns match all of a message, so that one which quotes a schema does not count
    "no_thinking",
    "no_effort",
    "no_budget",
    "no_kwargs",
    "no_images",
    "no_json_object",
    "no_grammar",  # can be made of the tools' schemas
    "not_found",  # a model or a route
    "call_ids",
    "blank_turn",
    "text_or_thought",  # beside a call, but not both
]


class ErrorPattern(NamedTuple):
    server: str
    meaning: Meaning
    pattern: str  # PROMPT and CONTEXT stand for those counts


_MOST = "maximum context length (?:is|of) CONTEXT"
_ASKED = "(?:requested|resulted in|has|at least)(?: a total of)?"
_PATTERNS = (
    ErrorPattern(
        "llama-server", "full_context", r"request \(PROMPT tokens\) exceeds the available context size \(CONTEXT"
    ),
    ErrorPattern("llama-server", "full_context", "Context size has been exceeded|exceeds the available context size"),
    ErrorPattern("llama-server", "unparsed_output", "Failed to parse input|The model produced output that"),
    ErrorPattern("llama-server", "no_grammar", "failed to parse grammar"),
    ErrorPattern("llama-server", "no_tools", r"\A(?:tools|tool_choice) param requires --jinja flag\Z"),
    ErrorPattern("Ollama", "full_context", "the prompt is longer than the context length"),
    ErrorPattern("Ollama", "no_tools", r"\A[^\n{]{0,200} does not support tools\.?\Z"),
    ErrorPattern("Ollama", "no_thinking", "does not support thinking"),
    ErrorPattern("Ollama", "no_effort", "invalid reasoning value|think value"),
    ErrorPattern(
        "FastFlowLM", "full_context", "not fit in the context window: PROMPT tokens, the context length is CONTEXT"
    ),
    ErrorPattern("FastFlowLM", "full_context", "Max length reached"),
    ErrorPattern(
        "OpenVINO", "output_limit", r"prompt tokens: PROMPT \+ max tokens value: \d+ exceeds model max length: CONTEXT"
    ),
    ErrorPattern("OpenVINO", "full_context", "prompt tokens: PROMPT exceeds model max length: CONTEXT"),
    ErrorPattern("OpenVINO", "full_context", "Input length exceeds pipeline capabilities: PROMPT > CONTEXT"),
    ErrorPattern("OpenVINO", "full_context", "Input length exceeds the maximum allowed length"),
    ErrorPattern(
        "LM Studio", "full_context", r"greater than the context length(?: \(n_keep: PROMPT ?>= n_ctx: CONTEXT)?"
    ),
    ErrorPattern("LM Studio", "full_context", "loaded with (?:a )?context length of only CONTEXT"),
    ErrorPattern("LM Studio", "no_json_object", r"response_format\.type\W+must be"),
    ErrorPattern(
        "vLLM", "output_limit", rf"is too large: \d+\..{{0,40}}{_MOST} tokens and your request has PROMPT input"
    ),
    ErrorPattern("vLLM", "output_limit", rf"{_MOST} tokens.{{0,60}}\(PROMPT in (?:the messages|your prompt)"),
    ErrorPattern(
        "vLLM", "output_limit", rf"{_MOST} tokens.{{0,40}} output tokens and your prompt contains PROMPT input"
    ),
    # Here the prompt's count is only the least that would be too much.
    ErrorPattern(
        "vLLM", "output_limit", rf"{_MOST} tokens.{{0,30}}requested [1-9]\d* output tokens and your prompt contains"
    ),
    ErrorPattern(
        "vLLM", "output_limit", r"tokens=\d+ cannot be greater than max_model_len=(?:max_total_tokens=)?CONTEXT"
    ),
    ErrorPattern(
        "vLLM", "full_context", r"prompt \(length PROMPT\).{0,80} longer than the maximum model length of CONTEXT"
    ),
    ErrorPattern(
        "vLLM", "no_tools", r"\A[^\n{]{0,60} requires --(?:enable-auto-tool-choice|tool-call-parser)[^\n{]{0,60}\Z"
    ),
    ErrorPattern("vLLM", "no_kwargs", r"chat_template\w* (?:is|are) not supported"),
    ErrorPattern("vLLM", "no_budget", "reasoning_config is not configured"),
    ErrorPattern("gpt-oss's template", "text_or_thought", "both content and (?:thinking|reasoning)"),
    ErrorPattern("Mistral's templates", "call_ids", "length (?:of )?9"),
    ErrorPattern("Mistral's templates", "blank_turn", "message must have"),
    ErrorPattern("any", "full_context", rf"{_MOST}.{{0,120}}?{_ASKED} PROMPT (?:input )?tokens"),
    ErrorPattern("any", "full_context", f"{_MOST}|maximum context length"),
    ErrorPattern("any", "no_effort", "(?:reasoning|thinking)[_ .]effort"),
    ErrorPattern(
        "any", "not_found", r"not.?found|not? (?:such|exist)|could not find|unknown model|cannot post|status 404"
    ),
    ErrorPattern("any", "no_images", r"image|\bvision|multi-?modal|mmproj"),
)


def _compiled(pattern: str) -> re.Pattern[str]:
    for name in ("prompt", "context"):
        pattern = pattern.replace(name.upper(), rf"(?P<{name}>\d{{1,12}})")
    return re.compile(pattern, re.IGNORECASE | re.DOTALL)


def counts_in(words: str, meaning: Meaning) -> dict[str, int] | None:
    """None if the words do not mean that. The patterns are compiled on first use, and `re` keeps them."""
    for row in _PATTERNS:
        if row.meaning == meaning and (found := _compiled(row.pattern).search(words)):
            return {name: int(count) for name, count in found.groupdict().items() if count}
    return None


def means(words: str, meaning: Meaning) -> bool:
    return counts_in(words, meaning) is not None
