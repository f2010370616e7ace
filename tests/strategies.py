"""Replies made of the pieces that the filters look for, and ways to cut them."""

from hypothesis import strategies as st

from tests.support import cut_at

TAGS = ["<think>", "</think>", "<thi", "</th", "nk>", "`</think>", "[THINK]", "[/THINK]"]
MARKUP = [
    *(
        "<|channel|>analysis<|message|>",
        "<|start|>assistant",
        "<|channel|>",
        "final",
        "<|message|>",
        "<|end|>",
        " to=f",
    ),
    *("<|im_end|>", "<|im_", "```", "```json\n", "`"),
]
PLAIN = ["a", "b", "ab", " ", "\n", "\r\n", "<", "{", '"', "\\", "é", "🙂", "GO", "END"]
CALLS = [
    *("<tool_call>", "</tool_call>", '{"name":"read","arguments":{"path":"', '"}}', "<function=read>", "</function>"),
    *("<parameter=path>", "</parameter>", "read", "<arg_key>path</arg_key><arg_value>", "</arg_value>"),
    '<tool_call>{"name":"read","arguments":{"path":"a"}}</tool_call>',
    '<tool_call>{"name":"other"}</tool_call>',
    "<tool_call><function=read><parameter=path>a</parameter></function></tool_call>",
    "<tool_call>read<arg_key>path</arg_key><arg_value>a</arg_value></tool_call>",
    "<tool_call>read</tool_call>",
]


def texts(*vocabularies, max_size=14):
    word = st.one_of(*map(st.sampled_from, vocabularies))
    return st.builds(
        str.__add__,
        st.sampled_from(["", "", "", "<think>", "<|channel|>analysis<|message|>"]),
        st.lists(word, max_size=max_size).map("".join),
    )


replies = st.one_of(texts(TAGS, PLAIN), texts(TAGS, PLAIN, MARKUP, MARKUP), texts(TAGS, PLAIN, CALLS, CALLS))
markers = st.lists(
    st.sampled_from(["GO", "END", "</think>", "<think>", "ab", "aab", "b", "\n", "k>\n", "🙂"]), max_size=3
)


def cut(data, whole):
    return cut_at(whole, data.draw(st.sets(st.integers(0, len(whole)), max_size=20)))
