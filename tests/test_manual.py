"""Runs the example in each section of the rules, and follows the manual's links."""

import json
import re
from collections import defaultdict

import pytest
import yaml
from aiohttp import web

from tests.support import CHAT, DONE, HI, ROOT, event, events_of, read, stream

RULE_PAGES = ("apis", "thinking", "start-and-stop", "mends", "tool-calls", "prompts")
RULES = "".join((ROOT / "docs" / f"{name}.md").read_text("utf-8") for name in RULE_PAGES)
SECTIONS = dict(re.findall(r"^## (.*)\n\n((?s:.*?))(?=^## |\Z)", RULES, re.M))
# Figures, and rules about several requests of a client.
WITHOUT_EXAMPLE = ("What it saves", "Read it ahead", "Why a turn was slow", "A context that requests share")
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def cut_down(value, shown):
    """Only the fields that the example shows."""
    if isinstance(shown, dict):
        return {key: cut_down(value[key], one) for key, one in shown.items()}
    if isinstance(shown, list):
        return [cut_down(*pair) for pair in zip(value, shown, strict=True)]
    return value


def upstream_answer(label, text, path):
    if label == "upstream fails":
        return web.json_response({"error": {"message": text}}, status=500)
    if label == "upstream writes":
        return [text.encode() + b"\n\n"]
    return [event({"choices": [{"text": text}]}), DONE] if path == "/v1/completions" else stream(text)


def client_view(data):
    if not data.startswith(b"{"):
        return {"reasoning_content": read(data).reasoning, "content": read(data).content}
    (choice,) = json.loads(data).get("choices") or [json.loads(data)]
    return choice | choice.get("message", {})


@pytest.mark.parametrize("title", [title for title in SECTIONS if title not in WITHOUT_EXAMPLE])
async def test_the_example_is_true(serve, upstream, title):
    example = re.search(r"```text\n(.*?)\n```", SECTIONS[title], re.DOTALL)[1]
    lines, by_label = [yaml.safe_load(line).popitem() for line in example.splitlines()], defaultdict(list)
    for label, value in lines:
        by_label[label].append(value)
    path, config, fields = (
        by_label.pop(label, [default])[0]
        for label, default in [("client posts to", CHAT), ("config", {}), ("client sends", {})]
    )
    upstream.probe_script = stream(*by_label.pop("probe reads", ["2"]))
    answering = ("upstream sends", "upstream fails", "upstream writes")
    answers = [upstream_answer(label, value, path) for label, value in lines if label in answering]
    upstream.script = lambda body: answers.pop(0) if answers else stream("Hi")
    data = await (await (await serve(**config)).post(path, json=HI | fields)).read()
    seen = {
        "upstream gets": lambda: upstream.bodies[-1:],
        "client gets": lambda: [client_view(data)],
        "client reads": lambda: events_of(data),
    }
    expected = {label: values for label, values in by_label.items() if label not in answering}
    assert expected and not answers
    assert {label: cut_down(seen[label](), values) for label, values in expected.items()} == expected


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_every_file_that_a_contributor_is_sent_to_exists():
    named = re.findall(r"`((?:proxy|tests)/[\w./]+)`", (ROOT / "CONTRIBUTING.md").read_text())
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_every_file_that_a_comment_or_a_page_names_exists():
    """Only for the way of a request. The commands and agents name files of made-up projects."""
    existing = [file.as_posix() for folder in ("proxy", "tests") for file in (ROOT / folder).rglob("*.py")]
    layers = ("server", "upstream", "request", "reply", "wire", "config")
    sources = [file for layer in layers for file in (ROOT / "proxy" / layer).rglob("*.py")]
    missing = [
        (file.name, name)
        for file in [*PAGES, *sources]
        for name in re.findall(r"(?<![\w/.*-])(\w\w[\w/]*\.py)\b", file.read_text("utf-8"))
        if not any(path.endswith(f"/{name}") for path in existing)
    ]
    assert not missing, missing
