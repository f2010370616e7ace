import pytest
from multidict import CIMultiDict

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
