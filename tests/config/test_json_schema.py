import json
import re

import pytest
import yaml
from jsonschema import Draft202012Validator

from proxy.config.load import ConfigError, Source
from tests.config.json_schema import json_schema
from tests.support import ROOT

SCHEMA = json.loads((ROOT / "config.schema.json").read_text())
is_valid = Draft202012Validator(SCHEMA).is_valid


def test_the_file_is_made_from_the_configs_types():
    Draft202012Validator.check_schema(SCHEMA)
    assert json_schema() == SCHEMA, "run `python -m tests.config.json_schema > config.schema.json`"


def test_it_takes_every_config_of_the_project():
    texts = [(ROOT / name).read_text() for name in ("config.example.yaml", "deploy/config/config.yaml")]
    texts.append((ROOT / "deploy/config/team.yaml").read_text())
    for page in (ROOT / "docs").glob("*.md"):
        texts += re.findall(r"```yaml\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    assert "$schema=config.schema.json" in texts[0]
    assert [text for text in texts if not is_valid(yaml.safe_load(text))] == []


@pytest.mark.parametrize(
    ("text", "valid"),
    [
        pytest.param("upstreams: {a: 'box:1', b: {url: 'box:2', models: {m: other}}}", True, id="short forms"),
        pytest.param(
            "defaults: {stop: x, think: false, reasoning: off, reasoning_budget: none}", True, id="other spellings"
        ),
        pytest.param("defaults: {think: {tags: [a, b], opened: always}}", True, id="one pair of tags"),
        pytest.param("listen: {port: '${PORT:-1}'}\nauth:", True, id="a variable and an empty section"),
        pytest.param("defaults: {stopp: x}", False, id="an unknown key"),
        pytest.param("defaults: {ask_again: 6}", False, id="too many retries"),
        pytest.param("defaults: {reasoning_format: hide}", False, id="an unknown value"),
        pytest.param("profiles: {a: {think: false}}", False, id="a model's fact in a profile"),
        pytest.param("listen: {port: many}", False, id="a word as a port"),
        pytest.param("listen: {port: 70000}", False, id="too high a port"),
        pytest.param("routes: {match: {model: a}}", False, id="routes not in a list"),
    ],
)
def test_it_agrees_with_the_proxy(text, valid):
    try:
        loads = bool(Source().load(text.encode()))
    except ConfigError:
        loads = False
    assert (is_valid(yaml.safe_load(text)), loads) == (valid, valid)
