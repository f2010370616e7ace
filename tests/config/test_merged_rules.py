import pytest

from proxy.config.merged_rules import merged_rules, profiles_named
from proxy.config.routing import Profiles, Router
from proxy.failure import Failure
from tests.support import CHAT, config_of

CONFIG = {
    "defaults": {"stop": "END", "request": {"set": {"a": 0, "b": 0, "c": 0, "d": {"e": 0}}}},
    "routes": [
        {"match": {"model": "fast"}, "request": {"set": {"model": "qwen"}}, "check_calls": "never"},
        {"match": {"model": "qwen"}, "think": False, "ask_again": 1, "request": {"set": {"b": 1, "d": {"f": None}}}},
    ],
    "profiles": {
        "copilot": {"reasoning_id": False, "request": {"set": {"c": 2}}},
        "alice": {"api_keys": "A", "request": {"set": {"c": 3}}},
        "bob": {"api_keys": "B"},
    },
}


@pytest.mark.parametrize(
    ("model", "names", "key", "expected"),
    [
        pytest.param("qwen", [], "request.set.a", ("0", "defaults"), id="defaults"),
        pytest.param("qwen", [], "request.set.b", ("1", "routes[1]"), id="route"),
        pytest.param("qwen", [], "request.set.d.e", ("0", "defaults"), id="nested"),
        pytest.param("qwen", [], "request.set.d.f", ("null", "routes[1]"), id="null"),
        pytest.param("qwen", ["copilot"], "request.set.c", ("2", "profiles.copilot"), id="client"),
        pytest.param("qwen", ["alice", "copilot"], "request.set.c", ("3", "profiles.alice"), id="key beats client"),
        pytest.param("m", ["copilot"], "promote_reasoning", ("true", "profiles.copilot (built in)"), id="built in"),
        pytest.param("m", ["copilot"], "reasoning_id", ("false", "profiles.copilot"), id="built in, but changed"),
        pytest.param("fast", [], "think", ("false", "routes[1]"), id="fact of an alias's model"),
        pytest.param("fast", [], "check_calls", ('"never"', "routes[0]"), id="fact of an alias"),
        pytest.param("fast", [], "ask_again", None, id="rule of an alias's model"),
        pytest.param("fast", [], "mend_requests", None, id="not stated"),
    ],
)
def test_each_rule_has_its_value_and_origin(model, names, key, expected):
    router = Router(config_of(CONFIG))
    rules = merged_rules(router, model, profiles_named(router, names), CHAT)
    assert {rule.key: (rule.value, rule.origin) for rule in rules}.get(key) == expected


def test_the_profile_with_keys_is_the_keys():
    assert profiles_named(Router(config_of(CONFIG)), ["alice", "", "copilot"]) == Profiles("copilot", "alice")


@pytest.mark.parametrize(
    "names", [["alise"], ["alice", "bob"], ["copilot", "answer-only"]], ids=["unknown", "two keys", "two clients"]
)
def test_profiles_that_no_request_can_have_are_refused(names):
    with pytest.raises(Failure):
        profiles_named(Router(config_of(CONFIG)), names)
