"""Fills a page's Jinja2 template, in which every value is escaped and shown to the letter."""

from functools import cache
from typing import TYPE_CHECKING

from proxy.config.describe import printable
from proxy.server.pages.html import asset

if TYPE_CHECKING:
    from jinja2 import Environment


def render(template: str, **values: object) -> str:
    return _environment().get_template(template).render(values)


@cache
def _environment() -> "Environment":
    import jinja2  # imported here, so that a proxy which shows no page does not keep it in memory

    return jinja2.Environment(
        loader=jinja2.FunctionLoader(asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_spelled_out,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def _spelled_out(value: object) -> object:
    """Makes a text's control characters visible. What a macro gives is HTML already, and stays as it is."""
    return printable(value) if isinstance(value, str) and not hasattr(value, "__html__") else value
