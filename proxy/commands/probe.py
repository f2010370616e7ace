"""`think-proxy check --probe`: what the proxy's probe finds for each model, under every name that reaches it."""

import sys
from collections.abc import Awaitable
from typing import NamedTuple

from aiohttp import ClientResponse

from proxy.commands.terminal import print_table, printable
from proxy.config.routing import Profiles, Router
from proxy.config.schema import Config, Think
from proxy.failure import Failure
from proxy.request.build import UpstreamRequest
from proxy.request.plan import Plan, make_plan
from proxy.request.probe import PROBE_HEADER, PROBE_TOKENS, probe_plan, situation_of
from proxy.request.refusals import Mender
from proxy.server.probe_exchange import run_probe
from proxy.upstream.headers import OWN_CREDENTIALS
from proxy.upstream.upstreams import Upstreams
from proxy.wire.body import Body
from proxy.wire.dialects import CHAT, CHAT_PATH, UNTRANSLATED
from proxy.wire.models import Finding, Model, find_model

_FINDINGS: dict[Finding, str] = {
    "split": "split: the upstream sends reasoning in a field of its own",
    "inline": "inline: the reply starts with an opening tag",
    "opened": "opened by the template: the reply starts inside a block",
    "none": "no reasoning in this reply",
    "unclear": f"unclear: no tag within {PROBE_TOKENS} tokens, so a reply is taken to start inside a block",
}


class _Job(NamedTuple):
    upstream: str
    label: str
    plan: Plan


def _jobs(router: Router, models: dict[str, dict[str, Model]], only: str | None) -> list[_Job]:
    """`models`: those of each upstream that answers. Aliases, and profiles that set a model, are probed too."""
    listed = [
        name
        for offers in models.values()
        for name, model in offers.items()
        if name == only or (model.purpose == "chat" and not model.may_be_uninstalled)
    ]
    asked: list[tuple[str, str | None]] = [(name, None) for name in dict.fromkeys([*listed, *router.aliases(None)])]
    for profile_name in router.config.profiles:
        asked += [(name, profile_name) for name in router.aliases(profile_name) if name not in router.aliases(None)]
    asked += [("", name) for name, profile in router.config.profiles.items() if "model" in profile.request.set]
    jobs = []
    for name, profile in asked:
        routing = router.resolve(name, Profiles(profile), CHAT_PATH)
        plan = make_plan(CHAT, Body({"model": name}), UNTRANSLATED, routing.rules, router.config.limits)
        label = name if name == plan.model else f"{name or f'/p/{profile}/'} -> {plan.model}"
        listers = [upstream for upstream in models if find_model(models[upstream], plan.model)]
        routed = [upstream for upstream in router.upstreams(routing.route) if upstream in models]
        if only in (None, name, plan.model):
            jobs += [_Job(one, label, plan) for one in routed or listers or list(models)[:1]]
    return sorted(jobs, key=lambda job: (job.upstream, job.plan.model))  # so that each model is loaded once


async def probe_all(upstreams: Upstreams, router: Router, models: dict[str, dict[str, Model]], only: str | None) -> int:
    """Returns the number of problems."""
    jobs = _jobs(router, models, only)
    config = router.config
    if only and not jobs:
        print(f"\nNothing to probe: no upstream lists `{printable(only)}`, and it is no alias.")
        print("If a server has it all the same, state it under that upstream's `models` in the config.")
        return 1
    if not only and any(model.may_be_uninstalled for offers in models.values() for model in offers.values()):
        print("\nModels that a probe might download are left out. Name one with --model, or state it in the config.")
    rows = []
    problems = 0
    for position, job in enumerate(jobs, 1):
        print(f"Probing {printable(job.label)} on {job.upstream} ({position} of {len(jobs)})", file=sys.stderr)
        try:
            usual = await _probe(upstreams, config, job, job.plan.thinking.enabled)
            switched_off = await _probe(upstreams, config, job, thinking_enabled=False)
        except Failure as failure:
            problem = f"FAILED: {failure.message[:200]}"
            lines = []
        else:
            lines = [_FINDINGS[usual], f"with thinking off, {_FINDINGS[switched_off]}"]
            problem = _leaking_setting(config, job) if "opened" in (usual, switched_off) else ""
        problems += bool(problem)
        rows.append([job.upstream, job.label, "\n".join(filter(None, [*lines, problem]))])
    print_table(["UPSTREAM", "MODEL", "REASONING"], rows)
    if rows and not problems:
        print("\nThe proxy handles this reasoning. Whether a model is fit for agent work, `check --agent` tells.")
    return problems


async def _probe(upstreams: Upstreams, config: Config, job: _Job, thinking_enabled: bool | None) -> Finding:
    upstream = config.servers[job.upstream]
    plan = job.plan
    if not plan.text.tags:  # under `think: false`, whose leak it has to see
        plan = make_plan(CHAT, plan.body, UNTRANSLATED, plan.rules.model_copy(update={"think": Think()}), plan.limits)
    capabilities = await upstreams.capabilities.of_server(upstream, plan.model, OWN_CREDENTIALS)
    headers = {**OWN_CREDENTIALS.headers_for(upstream), "Content-Type": "application/json", PROBE_HEADER: "1"}

    def post(request: UpstreamRequest) -> Awaitable[ClientResponse]:
        target = request.own_path or CHAT_PATH
        return upstreams.transport.send(upstream, "POST", target, headers, request.body, config.timeouts.connect)

    situation = situation_of(plan, Mender(plan, capabilities).build())._replace(thinking_enabled=thinking_enabled)
    return await run_probe(probe_plan(plan, situation), capabilities, post, config.timeouts.idle)


def _leaking_setting(config: Config, job: _Job) -> str:
    """For a model whose template opens the block."""
    if config.servers[job.upstream].splits_reasoning:
        return f"PROBLEM: remove `splits_reasoning` from the upstream `{job.upstream}`"
    if not (think := job.plan.rules.think) or think.opened is False:
        return f"PROBLEM: remove `{'opened' if think else 'think'}: false` from this model's rules"
    return ""
