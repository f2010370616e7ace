import pytest
from multidict import CIMultiDict

from proxy.config.load import ConfigError, Source
from proxy.config.routing import Profiles, Router
from proxy.failure import Failure
from tests.support import config_of

PROFILES = {
    "copilot": {"match": {"headers": {"X-Mine": "1"}}},
    "curl": {"match": {"headers": {"User-Agent": "curl/*"}}},
    "alice": {"api_keys": "A"},
    "bob": {"api_keys": "B", "match": {"headers": {"X-Bob": "*"}}},
}
OWNERS_KEY = []  # it is in no profile


def chosen(named, of_key, headers):
    return Router(config_of({"profiles": PROFILES})).profiles(named, of_key, CIMultiDict(headers))


@pytest.mark.parametrize(
    ("named", "of_key", "headers", "expected"),
    [
        pytest.param(None, None, {"User-Agent": "OpenAI/JS"}, (None, None), id="nothing matches"),
        pytest.param(None, None, {"user-agent": "curl/8"}, ("curl", None), id="a header"),
        pytest.param(None, None, {"X-Initiator": ""}, ("copilot", None), id="a built-in match"),
        pytest.param(None, None, {"X-Mine": "1"}, ("copilot", None), id="a match that extends a built-in one"),
        pytest.param("answer-only", None, {"X-Mine": "1"}, ("answer-only", None), id="the URL beats a header"),
        pytest.param(None, ["alice"], {"X-Mine": "1"}, ("copilot", "alice"), id="a key, on top of a header"),
        pytest.param("copilot", ["alice"], {}, ("copilot", "alice"), id="a key, on top of the URL"),
        pytest.param("alice", ["alice"], {"X-Mine": "1"}, ("copilot", "alice"), id="a key, at its own URL"),
        pytest.param("bob", ["alice", "bob"], {}, (None, "bob"), id="a key in two profiles picks one"),
        pytest.param(None, ["alice"], {"X-Bob": "1"}, (None, "alice"), id="no header gets another key's profile"),
        pytest.param(None, OWNERS_KEY, {"X-Bob": "1"}, (None, None), id="not even with the owner's key"),
        pytest.param("bob", None, {}, ("bob", None), id="profiles' keys alone lock nothing"),
    ],
)
def test_how_profiles_are_chosen(named, of_key, headers, expected):
    assert chosen(named, of_key, headers) == expected


@pytest.mark.parametrize(
    ("named", "of_key", "status", "words"),
    [
        pytest.param("copilt", None, 400, "did you mean `copilot`", id="a typo"),
        pytest.param("bob", ["alice"], 403, "keys of its own", id="another profile's key"),
        pytest.param("bob", OWNERS_KEY, 403, "keys of its own", id="the owner's key"),
    ],
)
def test_a_profile_that_cannot_be_named(named, of_key, status, words):
    with pytest.raises(Failure, match=words) as raised:
        chosen(named, of_key, {})
    assert raised.value.status == status


def test_each_layer_beats_those_below_and_routes_see_the_keys_profile():
    config = {
        "defaults": {"stop": "default", "system_prompt": "default", "start_strings": "default", "ask_again": 0},
        "routes": [
            {"match": {"profile": "editor"}, "ask_again": 5},
            {"match": {"profile": "alice"}, "stop": "route", "system_prompt": "route", "start_strings": "route"},
        ],
        "profiles": {"editor": {"stop": "client", "system_prompt": "client"}, "alice": {"stop": "key"}},
    }
    rules = Router(config_of(config)).resolve("m", Profiles("editor", "alice"), "/").rules
    assert (rules.stop, rules.system_prompt, rules.start_strings, rules.ask_again) == (["key"], "client", ["route"], 0)


@pytest.mark.parametrize(
    ("model", "profile", "opened", "recovers"),
    [
        pytest.param("fast", None, True, False, id="an alias gets the model's facts"),
        pytest.param("own", None, "always", False, id="its own route beats them"),
        pytest.param("own", "p", True, False, id="but not where a profile sets the model"),
        pytest.param("x", None, "auto", True, id="another model"),
    ],
)
def test_the_facts_follow_the_model_that_is_finally_asked_for(model, profile, opened, recovers):
    to_real = {"request": {"set": {"model": "real"}}}
    routes = [
        {"match": {"model": "fast"}, **to_real},
        {"match": {"model": "own"}, "think": {"opened": "always"}, **to_real},
        {"match": {"model": "real"}, "think": {"opened": True}, "recover_tool_calls": False, "stop": "not inherited"},
    ]
    rules = (
        Router(config_of({"routes": routes, "profiles": {"p": to_real}})).resolve(model, Profiles(profile), "/").rules
    )
    assert (rules.think.opened, rules.recover_tool_calls, rules.stop) == (opened, recovers, [])


@pytest.mark.parametrize(
    "rule",
    ["reasoning: maybe", "reasoning_budget: 0", "reasoning_budget: true", "cut_loops: 7", "think: {opened: aut}"],
)
def test_a_wrong_thinking_rule_names_its_line(rule):
    with pytest.raises(ConfigError, match=f":2: defaults.{rule.split(':')[0]}"):
        Source().load(f"defaults:\n  {rule}\n".encode())
