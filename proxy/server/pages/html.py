"""Small parts of a page that is made on the server. Foreign text goes through `escape`."""

from collections.abc import Iterable
from html import escape


def code(text: str) -> str:
    return f"<code>{escape(text)}</code>"


def lines(texts: list[str]) -> str:
    return "<br>".join(map(escape, texts))


def table(heads: list[str], rows: Iterable[list[str]]) -> str:
    """The cells are HTML already."""
    head = "".join([f"<th>{head}</th>" for head in heads])
    body = "".join(["<tr>" + "".join([f"<td>{cell}</td>" for cell in row]) + "</tr>" for row in rows])
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
