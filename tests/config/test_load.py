import re

import pytest

from proxy.config.load import UPSTREAM, ConfigError, Source
from proxy.config.schema import Config, Section
from tests.support import ROOT

PLAIN = "upstreams:\n  gpu: {url: 'http://box:8080'}\ndefaults:\n  stop: [é]\n"


def load(text, **overrides):
    return Source("my.yaml", **overrides).load(text if isinstance(text, bytes) else text.encode())


def problems(text, **overrides):
    with pytest.raises(ConfigError) as raised:
        load(text, **overrides)
    return raised.value.problems


def test_the_example():
    config = Source(ROOT / "config.example.yaml").load()
    assert config.upstreams["llama"].url == "http://127.0.0.1:8080"
    assert config.profiles["copilot"].reasoning_id and config.profiles["copilot"].request.remove == ["temperature"]


def test_the_compose_config(monkeypatch):
    monkeypatch.setenv("SPLITS_REASONING", "true")
    config = Source(ROOT / "deploy/config/config.yaml", {UPSTREAM: ("--upstream", "llama:8080")}).load()
    assert [(u.url, u.splits_reasoning) for u in config.upstreams.values()] == [("http://llama:8080", True)]


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda p: p.name)
def test_every_config_in_the_docs_loads(page, monkeypatch):
    for text in re.findall(r"```yaml\n(?!services:)(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
        for name in re.findall(r"\$\{(\w+)\}", text):
            monkeypatch.setenv(name, name)
        assert load(text).model_fields_set


def test_every_key_is_documented():
    def sections(base):
        return [found for section in base.__subclasses__() for found in (section, *sections(section))]

    words = set(re.findall(r"\w+", (ROOT / "docs/configuration.md").read_text(encoding="utf-8")))
    assert {key for section in sections(Section) for key in section.model_fields} <= words


@pytest.mark.parametrize(
    "saved",
    [
        pytest.param(PLAIN.encode("utf-8-sig"), id="a byte order mark"),
        pytest.param(PLAIN.replace("\n", "\r\n").encode("utf-16"), id="UTF-16 with CRLF"),
        pytest.param(PLAIN.replace("[é]", "é"), id="one item for a list"),
        pytest.param(PLAIN.replace("http://", ""), id="no scheme"),
        pytest.param(PLAIN.replace("8080", "8080/"), id="a closing slash"),
        pytest.param(PLAIN.replace("{url: 'http://box:8080'}", "box:8080"), id="a bare URL"),
        pytest.param(PLAIN + "routes:\nauth:\n", id="empty sections"),
        pytest.param(PLAIN.replace("stop: [é]", "<<: {stop: [é]}"), id="a merge key"),
    ],
)
def test_as_people_save_it(saved):
    assert load(saved) == load(PLAIN)


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("", id="no bytes"),
        pytest.param("# nothing\n", id="a comment"),
        pytest.param("---\n", id="a document marker"),
        pytest.param(b"\xef\xbb\xbf", id="a UTF-8 mark"),
        pytest.param(b"\xff\xfe", id="a UTF-16 mark"),
    ],
)
def test_an_empty_file(text):
    assert load(text) == Config()


@pytest.mark.parametrize(
    ("url", "chat", "other"),
    [
        pytest.param("h", "http://h/v1/x", "http://h/props", id="a bare host"),
        pytest.param("h/v1/", "http://h/v1/x", "http://h/props", id="v1 with a slash"),
        pytest.param("h/api/v3", "http://h/api/v3/x", "http://h/api/props", id="another version"),
        pytest.param(
            "https://v2/llama", "https://v2/llama/v1/x", "https://v2/llama/props", id="a path with no version"
        ),
        pytest.param("v2", "http://v2/v1/x", "http://v2/props", id="a host named like a version"),
    ],
)
def test_base_paths(url, chat, other):
    upstream = load(f"upstreams: {{u: '{url}'}}").upstreams["u"]
    assert (upstream.address("/v1/x"), upstream.address("/props")) == (chat, other)


def test_words_stay_words():
    config = load(
        "inspector: yes\ndefaults: {stop: [no, off, 2026-01-01], think: off, request: {set: {a: null, b: 1e-3}}}"
    )
    assert (config.inspector, config.defaults.think) == (True, None)
    assert (config.defaults.stop, config.defaults.request.set) == (["no", "off", "2026-01-01"], {"a": None, "b": 0.001})


def test_variables(monkeypatch):
    monkeypatch.setenv("KEY", "0123")
    monkeypatch.setenv("EMPTY", "")
    config = load(
        "listen:\n  port: ${EMPTY:-9}\nauth:\n  api_keys: ${KEY}\n"
        "defaults:\n  stop: $${KEY}\n  request:\n    set:\n      top_p: ${UNSET:-0.5}\n"
    )
    assert (config.listen.port, config.auth.api_keys) == (9, ["0123"])
    assert (config.defaults.stop, config.defaults.request.set) == (["${KEY}"], {"top_p": 0.5})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        pytest.param("defaults:\n\tstop: a", "my.yaml:2: a tab", id="a tab"),
        pytest.param(
            "defaults: {}\n\ndefaults: {}",
            "my.yaml:3: defaults: duplicate key, first given on line 1",
            id="a duplicate key",
        ),
        pytest.param(
            "defaults:\n  stop: [User:]",
            "my.yaml:2: defaults.stop[0]: must be text, but YAML read a mapping",
            id="a colon in a list",
        ),
        pytest.param(
            "defaults:\n  start_strings: Answer: ", "my.yaml:2: a colon cannot stand here", id="a colon in a value"
        ),
        pytest.param("defaults: {stop: 'a}\n\n\n", "my.yaml:1: not valid YAML", id="an open quote"),
        pytest.param("auth: {api_keys: [${A}]}", "a variable needs quotes", id="a bare variable in a list"),
        pytest.param(
            "routes:\n- think:\n    opend: true",
            "my.yaml:3: routes[0].think.opend: unknown key; did you mean `opened`?",
            id="a misspelt key",
        ),
        pytest.param(
            "upstreams: {models: {url: a, models: {m: {contxt: 1}}}}",
            "did you mean `context`?",
            id="a misspelt key of a model",
        ),
        pytest.param("profiles: {p: {match: {header: {}}}}", "did you mean `headers`?", id="a misspelt key of a match"),
        pytest.param("defaults: {reasoning_format: dropp}", "did you mean `drop`?", id="a misspelt value"),
        pytest.param(
            "upstreams: {gpu: a}\nroutes: [{upstream: gpx}]",
            "my.yaml:2: routes[0].upstream: no upstream `gpx`; did you",
            id="an unknown upstream",
        ),
        pytest.param("profiles: {p: {think: false}}", "fact about a model", id="a model's fact in a profile"),
        pytest.param("stop: a", "belongs under `defaults`", id="a rule at the top"),
        pytest.param(
            "auth:\n  api_keys: ${NOT_SET}",
            "my.yaml:2: auth.api_keys: the environment variable NOT_SET is not set",
            id="an unset variable",
        ),
        pytest.param("auth:\n  api_keys:", "must not be empty", id="empty api_keys"),
        pytest.param(
            "upstreams: {u: {url: a, api_key: ''}}", "upstreams.u.api_key: must not be empty", id="an empty api_key"
        ),
        pytest.param("upstreams: {u: 'ftp://a'}", "must be an http or https address", id="another scheme"),
        pytest.param("upstreams: {u: 'a:port'}", "must be an http or https address", id="a word as a port"),
        pytest.param("upstreams: {u: 'localhost:8081'}", "the proxy's own address", id="its own address"),
        pytest.param("upstreams: {u: {}}", "upstreams.u.url: is missing", id="no URL"),
        pytest.param("listen: {port: true}", "listen.port: must be a number", id="a switch as a number"),
        pytest.param("defaults:\n  stop:\u00a0a", "my.yaml:2: a no-break space", id="a no-break space"),
        pytest.param("```yaml\ndefaults: {}\n```", "my.yaml:1: a backtick", id="a pasted fence"),
        pytest.param("defaults: {reasoning_format: DROP}", "did you mean `drop`?", id="a value in capitals"),
        pytest.param("routes: [{match: {model: *qwen*}}]", "starts with * needs quotes", id="a bare glob"),
        pytest.param("routes: [{model: q}]", "belongs under `match`", id="model outside match"),
        pytest.param("routes: [{match: q}]", "known keys: model, path", id="text as a match"),
        pytest.param("upstreams: {a: 8080}", "known keys: url,", id="a number as an upstream"),
        pytest.param("upstreams: http://a", "as in `main: http", id="a URL as upstreams"),
        pytest.param("timeouts: {idle: 10m}", "must be a plain number of seconds", id="a unit"),
        pytest.param("- a", "must be a mapping", id="a list at the top"),
        pytest.param("a: &a [*a]", "nested too deeply", id="an alias in itself"),
        pytest.param("# café".encode("cp1252"), "save the file as UTF-8", id="not UTF-8"),
    ],
)
def test_a_mistake_names_its_cause(text, expected):
    (problem,) = problems(text)
    assert expected in problem


def test_every_error_is_reported_and_no_secret():
    text = "listen: {port: x}\nroutes: [{upstream: u}]\nauth: {api_key: SECRET}\nupstreams: {v: 'http://a:SECRET@b'}"
    found = problems(text)
    assert [problem.split(":")[1] for problem in found] == ["1", "2", "3", "4"]
    assert "SECRET" not in "".join(found)


def test_overrides():
    text = "upstreams: {a: {url: a, api_key: k}, b: b}"
    upstreams = load(text, overrides={UPSTREAM: ("--upstream", "c")}).upstreams
    assert [(u.url, u.api_key) for u in upstreams.values()] == [("http://c", "k"), ("http://b", None)]
    assert problems(text, overrides={("listen", "port"): ("--port", "x")})[0].startswith("--port: ")


@pytest.mark.parametrize("text", ["auth: {api_keys:SECRET}", "auth: {api_keys: *SECRET}"], ids=["no space", "a star"])
def test_a_slip_in_a_key_is_an_error_that_does_not_quote_it(text):
    with pytest.raises(ConfigError) as raised:
        Source().load(text.encode())
    assert "SECRET" not in str(raised.value)
