"""`think-proxy check --probe`: probes each model under every name that reaches it, and says what the config lacks."""

import sys
from typing import NamedTuple

from msgspec.structs import replace

from proxy.commands.probe import MAX_TOKENS, QUESTION, Finding, probe
from proxy.commands.terminal import print_table, printable
from proxy.config.routing import Router
from proxy.failure import Failure
from proxy.observe.advice import advice_for_opened_block
from proxy.request.plan import Plan, make_plan
from proxy.upstream.transport import Transport
from proxy.wire.body import Body
from proxy.wire.dialects import CHAT, CHAT_PATH, UNTRANSLATED
from proxy.wire.models import Model, find_model

_FINDINGS: dict[Finding, str] = {
    "split": "split: the upstream sends reasoning in a field of its own",
    "inline": "inline: the reply starts with an opening tag",
    "opened": "opened by the template: the reply starts inside a block",
    "none": "no reasoning in this reply",
    "unclear": f"unclear: no tag within {MAX_TOKENS} tokens",
}


class _Job(NamedTuple):
    upstream: str
    label: str
    plan: Plan
    profile: str | None
    alias_route: int | None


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
        routing = router.resolve(name, profile, CHAT_PATH)
        plan = make_plan(CHAT, Body({"model": name, **QUESTION}), UNTRANSLATED, routing.rules, router.config.limits)
        label = name if name == plan.model else f"{name or f'/p/{profile}/'} -> {plan.model}"
        listers = [upstream for upstream in models if find_model(models[upstream], plan.model)]
        routed = [upstream for upstream in router.upstreams(routing.route) if upstream in models]
        if only in (None, name, plan.model):
            jobs += [
                _Job(one, label, plan, profile, routing.alias_route) for one in routed or listers or list(models)[:1]
            ]
    return sorted(jobs, key=lambda job: (job.upstream, job.plan.model))  # so that each model is loaded once


async def probe_all(transport: Transport, router: Router, models: dict[str, dict[str, Model]], only: str | None) -> int:
    """Returns the number of problems."""
    jobs, config = _jobs(router, models, only), router.config
    if only and not jobs:
        print(f"\nNothing to probe: no upstream lists `{printable(only)}`, and it is no alias.")
        return 1
    if not only and any(model.may_be_uninstalled for offers in models.values() for model in offers.values()):
        print("\nModels that a probe might download are left out. Name one with --model, or state it in the config.")
    rows, problems = [], 0
    new_routes: dict[str, str] = {}
    for position, job in enumerate(jobs, 1):
        label = f"Probing {printable(job.label)} on {job.upstream} ({position} of {len(jobs)})"
        print(label, end="" if sys.stderr.isatty() else "\n", file=sys.stderr, flush=True)

        def progress(tokens: int, label: str = label) -> None:
            if sys.stderr.isatty():
                print(f"\r{label}: {tokens} tokens", end="", file=sys.stderr, flush=True)

        try:
            usual, switched_off = [
                await probe(transport, plan, config.servers[job.upstream], config.timeouts, progress)
                for plan in (job.plan, replace(job.plan, switch=False))
            ]
        except Failure as failure:
            lines = [f"FAILED: {failure.message[:200]}"]
            problems += 1
        else:
            lines = [_FINDINGS[usual], f"with thinking off, {_FINDINGS[switched_off]}"]
            if "opened" in (usual, switched_off):
                advice = advice_for_opened_block(
                    router, job.upstream, job.plan.model, profile=job.profile, alias_route=job.alias_route
                )
                new_routes |= {job.plan.model: advice.new_route} if advice.new_route else {}
                lines += [f"PROBLEM: {change}" for change in advice.changes]
                problems += bool(advice.changes)
        rows.append([job.upstream, job.label, "\n".join(lines)])
        print(end="\n" if sys.stderr.isatty() else "", file=sys.stderr)
    print_table(["UPSTREAM", "MODEL", "REASONING"], rows)
    if new_routes:
        print("\nPaste this into the config; if it has `routes` already, add to those:\n\nroutes:")
        print(*(f"  - {printable(route)}" for route in new_routes.values()), sep="\n")
    elif rows and not problems:
        print("\nThe config handles this reasoning. Whether a model is fit for agent work, `check --agent` tells.")
    return problems
