"""What servers' errors mean, by their words. To understand one more server, add its patterns.

Servers share no error codes, so only the words tell a full context from a refused field:

    The server says                                                        Meaning
    ---------------------------------------------------------------------  ------------
    request (120 tokens) exceeds the available context size (100 tokens)   FULL_CONTEXT
    the input length exceeds the context length                            FULL_CONTEXT
    "m" does not support thinking                                          NO_THINKING
"""

import re


class Meaning:
    """One thing that an error may mean, with the patterns by which it is known. They ignore case.

    In a pattern, PROMPT and CONTEXT stand for those counts of tokens. The first pattern that matches counts.
    """

    def __init__(self, *patterns: str) -> None:
        prompt = r"(?P<prompt>\d{1,12})"
        context = r"(?P<context>\d{1,12})"
        self._patterns = [pattern.replace("PROMPT", prompt).replace("CONTEXT", context) for pattern in patterns]

    def counts_in(self, words: str) -> dict[str, int] | None:
        """Gives the counts that the words name, under `prompt` and `context`. None if they do not mean this."""
        for pattern in self._patterns:
            if found := re.search(pattern, words, re.IGNORECASE | re.DOTALL):
                return {name: int(count) for name, count in found.groupdict().items() if count}
        return None

    def is_in(self, words: str) -> bool:
        return self.counts_in(words) is not None


_MOST = "maximum context length (?:is|of) CONTEXT"
# The prompt fits, but not together with `max_tokens`. The first is OpenVINO's, and the others are vLLM's.
PROMPT_AND_OUTPUT_TOO_LONG = Meaning(
    r"prompt tokens: PROMPT \+ max tokens value: \d+ exceeds model max length: CONTEXT",
    rf"is too large: \d+\..{{0,40}}{_MOST} tokens and your request has PROMPT input",
    rf"{_MOST} tokens.{{0,60}}\(PROMPT in (?:the messages|your prompt)",
    rf"{_MOST} tokens.{{0,40}} output tokens and your prompt contains PROMPT input",
    # Here the prompt's count is only the least that would be too much, so it is of no use.
    rf"{_MOST} tokens.{{0,30}}requested [1-9]\d* output tokens and your prompt contains",
    r"tokens=\d+ cannot be greater than max_model_len=(?:max_total_tokens=)?CONTEXT",
)
# The context is too small for the conversation, so the client must shorten that.
FULL_CONTEXT = Meaning(
    r"request \(PROMPT tokens\) exceeds the available context size \(CONTEXT",  # llama-server
    "Context size has been exceeded|exceeds the available context size",
    "the (?:prompt is longer than|input length exceeds) the context length",  # Ollama
    "The prompt has PROMPT tokens, but the model takes at most CONTEXT",  # transformers
    "prompt longer than the context",  # 1bit
    "not fit in the context window: PROMPT tokens, the context length is CONTEXT",  # FastFlowLM
    "Max length reached",
    "prompt tokens: PROMPT exceeds model max length: CONTEXT",  # OpenVINO
    "Input length exceeds pipeline capabilities: PROMPT > CONTEXT",
    "Input length exceeds the maximum allowed length",
    r"greater than the context length(?: \(n_keep: PROMPT ?>= n_ctx: CONTEXT)?",  # LM Studio
    "loaded with (?:a )?context length of only CONTEXT",
    r"prompt \(length PROMPT\).{0,80} longer than the maximum model length of CONTEXT",  # vLLM
    rf"{_MOST}.{{0,120}}?(?:requested|resulted in|has|at least)(?: a total of)? PROMPT (?:input )?tokens",  # many
    f"{_MOST}|maximum context length",
)
# The context that llama-server's slots share is full, perhaps with other requests. Alone, it is a full context.
SHARED_CONTEXT_FULL = Meaning("Context size has been exceeded")
NO_TOOLS = Meaning(  # these match all of a message, so that one which quotes a schema does not count
    r"\A(?:tools|tool_choice) param requires --jinja flag\Z",  # llama-server
    r"\A[^\n{]{0,200} does not support tools\.?\Z",  # Ollama
    r"\A[^\n{]{0,60} requires --(?:enable-auto-tool-choice|tool-call-parser)[^\n{]{0,60}\Z",  # vLLM
    r"\A[^\n{]{0,200}`tools` could not be honoured[^\n{]{0,300}\Z",  # 1bit, on its NPU route
)
# The server could not parse what the model wrote.
UNPARSED_OUTPUT = Meaning(
    "Failed to parse input|The model produced output that",  # llama-server
    "XML syntax error on line|error parsing tool call",  # Ollama, for Qwen and for gpt-oss
)
# Each of these refuses one part of a request.
NO_GRAMMAR_FOR_SCHEMAS = Meaning("failed to parse grammar")  # llama-server
NO_THINKING = Meaning("does not support thinking")  # Ollama
NO_EFFORT = Meaning("invalid reasoning value|think value", "(?:reasoning|thinking)[_ .]effort")  # Ollama; many
NO_BUDGET = Meaning("reasoning_config is not configured")  # vLLM
NO_KWARGS = Meaning(r"chat_template\w* (?:is|are) not supported")  # vLLM
NO_JSON_OBJECT = Meaning(r"response_format\.type\W+must be")  # LM Studio
_IMAGES = r"(?:image(?:s|_url)?|vision|multi-?modal)(?: (?:inputs?|content|data|parts?|requests?))?"
# The model takes no images at all. One that is too large or of the wrong format is another matter: the user must know.
NO_IMAGES = Meaning(
    rf"\b{_IMAGES}\W{{0,2}} (?:is|are) (?:not |un|only )supported(?! (?:in|for) (?:tool|role))",  # llama-server
    rf"(?:not|n't|cannot) (?:support|accept|take|process) {_IMAGES}\b(?! (?:format|type|size|of|in|over|larger|with))",
    r"not an? (?:multi-?modal|vision)(?: language)? model|At most 0 image",  # vLLM
    "missing data required for image input",  # Ollama
    "Only 'text' content type is supported",  # mlx-lm
)
TEXT_AND_THOUGHT = Meaning("both content and (?:thinking|reasoning)")  # gpt-oss's template, beside a call
BAD_CALL_ID = Meaning("length (?:of )?9")  # Mistral's templates
BLANK_TURN = Meaning("message must have")  # Mistral's templates
# The server has no such model, or no such route.
NOT_FOUND = Meaning(r"not.?found|not? (?:such|exist)|could not find|unknown model|cannot post|status 404")
