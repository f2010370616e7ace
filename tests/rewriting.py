"""Upstream bytes in, client bytes out, with no sockets."""

import json
from itertools import chain, repeat

from hypothesis import strategies as st

from proxy.apis import registry
from proxy.config.routing import NO_PROFILES, Router
from proxy.failure import Failure
from proxy.reply.reply import Reply
from proxy.reply.start import stated_finding
from proxy.reply.stats import Stats
from proxy.request.plan import make_plan
from proxy.wire.body import Body
from proxy.wire.models import Capabilities
from tests.strategies import markers
from tests.support import CHAT, HI, READ_TOOL, config_of, read


class Services:
    """All that an API needs of the server in order to translate a request."""

    def __init__(self, path, request):
        self.path, self.target, self.request = path, path, request
        self.headers = request.pop("headers", {}) if "headers" in request else {}

    async def body(self):
        return Body(json.dumps(self.request).encode())

    async def known_name(self, spellings, upstream_path):
        return spellings[0]


def translated(path, request):
    try:
        registry.find("POST", path)[1].answer(Services(path, request)).send(None)
    except StopIteration as finished:
        return finished.value


def rewrite(
    parts,
    path=CHAT,
    body_complete=True,
    rules=None,
    limits=None,
    stats=None,
    writer=None,
    finding="none",
    late_finding="failed",
    again=None,
    retries=(),
    asked=None,
    capabilities=None,
    **request,
):
    """`again` answers each further request, by default as the first; or `retries` do in turn. `asked` collects them."""
    config = config_of({"defaults": rules or {}, "limits": limits or {}, "upstreams": {"u": "http://u"}})
    job = translated(
        path, ({"model": "m", "input": "Hi"} if path == "/v1/responses" else HI) | {"stream": True} | request
    )
    plan = make_plan(job.dialect, job.body, job.needs, Router(config).rules(None, NO_PROFILES), config.limits)
    reply = Reply(plan, writer or job.new_writer(plan.writing), stats or Stats())
    responses = chain([parts], retries, repeat(retries[-1] if retries else parts if again is None else again))
    try:
        reply.begin_at(Capabilities(plan.model, **capabilities or {}))
        while request := reply.next_request():
            response = reply.begin_try(request, stated_finding(plan, request, config.upstreams["u"]) or finding)
            if asked is not None:
                asked.append(json.loads(request.take_body()))
            response.server_name = (capabilities or {}).get("server_name", "other")
            try:
                for part in next(responses):
                    if not response.is_over:
                        reply.feed(response, part)
                if not response.is_over:
                    reply.end_body(response, body_complete=body_complete)
                if response.needs_late_probe:
                    response.settle(late_finding)
            except Failure as failure:
                reply.end_try(failure)
            else:
                reply.end_try()
        reply.complete()
    except Failure as failure:
        if remaining := reply.fall_back(failure):
            if not (reply.started and plan.writing.stream):
                raise remaining from None
            reply.fail(remaining)
    return reply.take_output()


def chat(parts, **options):
    """Fed as written and byte by byte."""
    data = b"".join(parts)
    got, bytewise = (read(rewrite(feed, **options)) for feed in (parts, [data[n : n + 1] for n in range(len(data))]))
    assert essence(got) == essence(bytewise)
    return got


def essence(got):
    return got.reasoning, got.content, got.calls, got.finish, got.error


def whole(message, finish="stop", **top):
    return json.dumps({"choices": [{"message": message, "finish_reason": finish}], **top}).encode()


requests = st.fixed_dictionaries(
    {
        "start_strings": markers,
        "stop": markers,
        "reasoning_format": st.sampled_from(["auto", "none", "drop", "deepseek-legacy"]),
        "tools": st.sampled_from([[], [READ_TOOL]]),
        "rules": st.fixed_dictionaries(
            {"think": st.sampled_from([False, {"opened": False}, {"opened": True}])}
            | dict.fromkeys(["promote_reasoning", "reasoning_id"], st.booleans())
        ),
    }
)
