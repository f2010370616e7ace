"""Wraps a page's HTML in a document, with the policy that guards it."""

import base64
import hashlib
from functools import cache
from importlib.resources import files

from aiohttp import web

PRIVATE = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
}
_POLICY = (
    "default-src 'none'; connect-src 'self'; img-src data:; form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
)
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
"""


@cache
def asset(name: str) -> str:
    """Returns the text of a file that ships in this folder."""
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def page(title: str, html: str, *, script: str = "", status: int = 200) -> web.Response:
    """Returns a whole page as a response, with a policy under which only its own style and script apply."""
    style = asset("pages.css")
    document = f"{_HEAD}<title>{title}</title>\n<style>{style}</style>\n{html}\n"
    if script:
        document += f"<script>{script}</script>\n"
    policy = f"{_POLICY}; style-src {_hash(style)}; script-src {_hash(script)}"
    headers = PRIVATE | {"Content-Security-Policy": policy}
    body = document.encode(errors="replace")
    return web.Response(status=status, body=body, content_type="text/html", charset="utf-8", headers=headers)


def _hash(source: str) -> str:
    """Returns the hash by which a Content-Security-Policy allows one inline style or script."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
