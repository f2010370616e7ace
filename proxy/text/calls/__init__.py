"""Recovers the tool calls that a model wrote as text (rules C1 to C3 in docs/behaviour.md).

`forms.py` is the table of each model's form. `reading.py` finds calls of those forms in a text, with the argument
parsers of `json_syntax.py`, `literal_syntax.py` and `tagged_syntax.py`. `recovery.py` is the filter that holds them.
"""
