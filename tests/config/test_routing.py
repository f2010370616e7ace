import pytest
from multidict import CIMultiDict

from proxy.config.load import ConfigError, Source
from proxy.config.routing import Router
from proxy.failure import Failure
from tests.support import config_of


def test_how_a_profile_is_chosen():
    profiles = {
        "copilot": {"match": {"headers": {"X-Mine": "1"}}},
        "curl": {"match": {"headers": {"User-Agent": "curl/*"}}},
    }
    router = Router(config_of({"profiles": profiles}))

    def chosen(named=None, keyed=(), **headers):
        return router.profile(named, keyed, CIMultiDict({k.replace("_", "-"): v for k, v in headers.items()}))

    assert chosen(user_agent="curl/8") == "curl"
    assert chosen(user_agent="GitHubCopilotChat/1") == chosen(x_initiator="") == chosen(x_mine="1") == "copilot"
    assert chosen(keyed=["answer-only"], user_agent="curl/8") == chosen("answer-only", x_mine="1") == "answer-only"
    assert chosen(user_agent="OpenAI/JS") is None
    with pytest.raises(Failure, match="did you mean `copilot`"):
        chosen("copilt")


@pytest.mark.parametrize(
    ("model", "profile", "opened", "recovers"),
    [("fast", None, True, False), ("own", None, "always", False), ("own", "p", True, False), ("x", None, "auto", True)],
)
def test_the_facts_follow_the_model_that_is_finally_asked_for(model, profile, opened, recovers):
    to_real = {"request": {"set": {"model": "real"}}}
    routes = [
        {"match": {"model": "fast"}, **to_real},
        {"match": {"model": "own"}, "think": {"opened": "always"}, **to_real},
        {"match": {"model": "real"}, "think": {"opened": True}, "recover_tool_calls": False, "stop": "not inherited"},
    ]
    rules = Router(config_of({"routes": routes, "profiles": {"p": to_real}})).resolve(model, profile, "/").rules
    assert (rules.think.opened, rules.recover_tool_calls, rules.stop) == (opened, recovers, [])


@pytest.mark.parametrize(
    "rule",
    ["reasoning: maybe", "reasoning_budget: 0", "reasoning_budget: true", "cut_loops: 7", "think: {opened: aut}"],
)
def test_a_wrong_thinking_rule_names_its_line(rule):
    with pytest.raises(ConfigError, match=f":2: defaults.{rule.split(':')[0]}"):
        Source().load(f"defaults:\n  {rule}\n".encode())
