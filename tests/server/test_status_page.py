"""What the status page answers, and that `check` says the same."""

import asyncio
import html
import re
import sys

import pytest

from proxy.config.load import Source
from proxy.server.reloading import reload_config
from tests.commands.test_check import check
from tests.support import CHAT, HI, chat, run, stream, until


async def page_of(client, query="", **options):
    return await (await client.get(f"/_proxy/{query}", raise_for_status=True, **options)).text()


def words(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def rows(page, table):
    body = re.search(rf'<table id="{table}">.*?<tbody>(.*?)</tbody>', page, re.S)[1]
    return [words(row) for row in re.findall(r"<tr>(.*?)</tr>", body, re.S)]


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        pytest.param("auth: {api_kyes: S3CRET}", "auth.api_kyes: unknown key; did you mean", id="misspelled"),
        pytest.param("auth: {S3CRET: alice}", "auth.…: unknown key", id="key as a name"),
        pytest.param("auth: {api_keys S3CRET: x}", "auth.…: unknown key", id="colon misplaced"),
        pytest.param("auth: {api_keys: a, S3CRET, S3CRET}", "duplicate key", id="no brackets"),
        pytest.param("auth: {api_keys: *S3CRET}", "needs quotes", id="read as an alias"),
        pytest.param("auth: {api_keys: !S3CRET!x y}", "tag handle", id="read as a tag"),
        pytest.param("profiles: {a: {S3CRET: x}}", "profiles.a.…: unknown key", id="in a profile"),
        pytest.param("IN-FORCE: x", "…: unknown key", id="key in force"),
    ],
)
async def test_it_says_why_an_edit_was_refused_and_shows_no_key(serve, upstream, tmp_path, edit, reason):
    client = await serve(profiles={"alice": {"api_keys": "IN-FORCE"}})
    state = client.proxy.config_state
    state.source = Source(tmp_path / "config.yaml")
    listen = client.proxy.router.config.listen
    began = state.since
    reload_config(state.source, edit.encode(), client.proxy, listen)
    page = words(await page_of(client))
    assert f"{state.source.file} is in force as it was at {began:%Y-%m-%d %H:%M:%S}" in page
    assert "was refused" in page and f"{state.source.file}:1: " in page and reason in page
    assert "S3CRET" not in page and "IN-FORCE" not in page
    reload_config(
        state.source, f"upstreams: {{a: '{upstream.url}'}}\nlisten: {{port: 1}}".encode(), client.proxy, listen
    )
    page = words(await page_of(client))
    assert "was refused" not in page and "takes a restart" in page and state.since >= began


async def test_the_page_check_and_a_request_agree_on_what_a_client_gets(serve, upstream, new_upstream, tmp_path):
    other = await new_upstream()
    config = {
        "upstreams": {"a": other.url, "b": {"url": upstream.url, "models": {"big": "m"}}},
        "routes": [
            {"match": {"model": "fast"}, "upstream": "b", "request": {"set": {"model": "big", "top_k": 1}}},
            {"match": {"model": "hers", "profile": "alice"}, "request": {"set": {"model": "m"}}},
        ],
        "profiles": {"alice": {"api_keys": "SECRET", "models": ["m", "tiny*"], "request": {"set": {"top_k": 2}}}},
        "auth": {"api_keys": "OWNERS"},
    }
    client = await serve(**config)
    page = await page_of(client, "?profile=answer-only&profile=alice&model=fast", headers={"X-Api-Key": "OWNERS"})
    assert rows(page, "destinations") == ["b m routes[0]"]
    assert set(rows(page, "rules")) == {
        'reasoning_format "drop" profiles.answer-only (built in)',
        'request.set.model "big" routes[0]',
        "request.set.top_k 2 profiles.alice",
    }
    assert rows(page, "aliases") == ["fast big any", "hers m alice"] and len(rows(page, "routes")) == 3
    assert "its key m tiny*" in rows(page, "profiles")[0] and "SECRET" not in page
    flags = "--profile", "alice", "--profile", "answer-only", "--model", "fast"
    checked = await check(tmp_path, config, *flags)
    assert {*rows(page, "rules"), *rows(page, "destinations"), 'its key models: ["m", "tiny*"]'} <= {*checked.rows}
    assert not upstream.probes
    await check(tmp_path, config, *flags, "--probe")
    assert upstream.probes
    await chat(client, HI | {"model": "fast"}, f"/p/answer-only{CHAT}", headers={"X-Api-Key": "SECRET"})
    assert upstream.bodies[-1]["model"] == "m" and upstream.bodies[-1]["top_k"] == 2


async def test_a_profile_that_does_not_exist_is_named(serve, upstream, tmp_path):
    assert "did you mean `copilot`" in await page_of(await serve(), "?profile=copilto&model=m")
    checked = await check(tmp_path, {"upstreams": {"a": upstream.url}}, "--profile", "copilto")
    assert checked.returncode == 2 and "did you mean `copilot`" in checked.stderr


async def test_it_shows_what_runs_and_what_waits_but_no_prompt(serve, upstream):
    client = await serve(upstreams={"box": {"url": upstream.url, "max_concurrent": 1}})
    release = asyncio.Event()
    upstream.script = [release, *stream("Hi")]
    body = HI | {"messages": [{"role": "user", "content": "PRIVATE"}]}
    first = asyncio.create_task(chat(client, body, f"/p/copilot{CHAT}"))
    await until(lambda: upstream.posts)
    second = asyncio.create_task(chat(client, body))
    await until(lambda: any(record.waits_for == "queue" for record in client.proxy.open_requests))
    page = await (await client.get("/", headers={"Accept": "text/html"})).text()
    release.set()
    await asyncio.gather(first, second)
    shown = [re.sub(r"\d+\.\d s$", "TIME", row) for row in rows(page, "requests")]
    assert shown == ["runs copilot m box TIME", "waits in the queue - m box TIME"] and "PRIVATE" not in page


async def test_a_slow_upstream_hides_no_other_model_from_a_stranger(serve, upstream, new_upstream):
    slow = await new_upstream()
    slow.pages["/v1/models"] = lambda _: asyncio.Event().wait()
    client = await serve(upstreams={"a": slow.url, "b": upstream.url}, auth={"api_keys": "MAIN"})
    page = await page_of(client, "?profile=copilot&model=m")
    assert "<code>m</code>" in page and "<h2>Config" not in page and "built in" not in page


async def test_models_with_one_shortcoming_share_one_warning(serve, upstream, tmp_path):
    small = {"id": "small", "meta": {"n_ctx": 4096}}
    upstream.pages["/v1/models"] = {"data": [*({"id": f"m{number}"} for number in range(30)), small]}
    page = await page_of(await serve())
    checked = await check(tmp_path, {"upstreams": {"a": upstream.url}})
    for text in (page, checked.stdout):
        assert text.count("Warning:") == 2 and text.count("Each of these models reports no context size") == 1
        assert "small has a context of 4,096" in text
    assert "The 30 models" in page and "\n  m29\n" in checked.stdout


@pytest.mark.parametrize("auth", [{}, {"api_keys": "MAIN"}], ids=["owner", "stranger"])
async def test_each_name_is_literal_and_on_its_own_line(serve, upstream, auth):
    upstream.pages["/v1/models"] = {"data": [{"id": name} for name in ("a  b", "c, d", "e\u202ef", "<b>")]}
    page = await page_of(await serve(auth=auth))
    assert all(f"<li><code>{name}</code></li>" in page for name in ("a  b", "c, d", "e\\u202ef", "&lt;b&gt;"))


async def test_a_proxy_that_shows_no_page_does_not_load_jinja():
    result = await run(sys.executable, "-c", "import sys, proxy.cli; print({'jinja2', 'markupsafe'} & {*sys.modules})")
    assert result.stdout.strip() == "set()"
