"""Strings in, labelled pieces out. Nothing here knows of HTTP or of an API's shape.

`pieces.py` has what the filters pass on, and `chain.py` puts the filters in order.
Every filter gives the same text and labels however its input is cut, in time linear in that input.
"""
