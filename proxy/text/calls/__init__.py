"""Recovers the tool calls that a model wrote as text.

`forms.py` is the table of each model's form, in the templates of `cursor.py`. `reading.py` reads one of them at a
place, with the argument parsers of `json_syntax.py`, `literal_syntax.py` and `tagged_syntax.py`, and the schemas of
`tools.py`. `runs.py` decides which calls count, with the help of `quotations.py`, and `recovery.py` is the filter that
holds text meanwhile. Afterwards, `left_as_text.py` finds what looks like a call and was not recovered.
"""
