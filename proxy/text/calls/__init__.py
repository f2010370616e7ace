"""Recovers the tool calls that a model wrote as text.

`forms.py` is the table of each model's form. `reading.py` reads one of them at a place, with the argument parsers of
`json_syntax.py`, `literal_syntax.py` and `tagged_syntax.py`. `runs.py` decides which calls count, and `recovery.py` is
the filter that holds text meanwhile.
"""
