"""The findings, for people and for programs."""

import json

from proxy.agents import TERMINAL_AGENTS
from proxy.commands.agent.findings import Findings
from proxy.commands.agent.tasks import TASKS
from proxy.commands.terminal import print_table, printable

_UNKNOWN = "unknown"
_YES_OR_NO = {True: "yes", False: "no", None: _UNKNOWN}
_ENOUGH = {True: "enough for", False: "too small for", None: "not known to suit"}


def print_report(findings: Findings) -> None:
    if not (model := findings.model):
        return
    not_run = len(TASKS) - findings.done - len(findings.failed)
    tasks = [f"{findings.done} of {len(TASKS)}" + (f"; {not_run} not run" if not_run else "")]
    tasks += [f"failed: {one.task.name}: {printable(one.fault.reason)}" for one in findings.failed if one.fault]
    context = [f"{findings.context:,} tokens" if findings.context else _UNKNOWN]
    waits = []
    for agent in TERMINAL_AGENTS:
        context.append(f"{_ENOUGH[findings.has_context_for(agent)]} {agent.title}, which needs {agent.context:,}")
        if seconds := findings.first_prompt_seconds(agent):
            waits.append(f"{agent.title}: {_duration(seconds)} for its {agent.first_prompt:,} tokens")
    rows = [
        ["Tasks done", "\n".join(tasks)],
        ["Context in use", "\n".join(context)],
        ["Template keeps tools", _YES_OR_NO[model.template_keeps_tools]],
        ["Template keeps earlier calls", _YES_OR_NO[model.template_keeps_calls]],
        ["Prompt tokens a second", _speed(findings.tokens_a_second("prompt"))],
        ["Output tokens a second", _speed(findings.tokens_a_second("predicted"))],
        ["Second turn hit the cache", _YES_OR_NO[findings.hits_cache]],
        ["An agent's first prompt", "\n".join(waits) or _UNKNOWN],
    ]
    print_table(["MODEL", printable(model.name)], rows)
    print(f"\n{printable(findings.verdict())}")
    for advice in findings.advice():
        print(f"- {advice}")


def print_json(findings: Findings) -> None:
    model = findings.model
    document = {
        "model": model and model.name,
        "fit": findings.is_fit,
        "verdict": findings.verdict(),
        "advice": list(findings.advice()),
        "stopped": findings.stopped,
        "tasks_done": findings.done,
        "tasks_total": len(TASKS),
        "context": findings.context,
        "agents": {
            agent.name: {
                "context_needed": agent.context,
                "context_is_enough": findings.has_context_for(agent),
                "first_prompt_tokens": agent.first_prompt,
                "first_prompt_seconds": findings.first_prompt_seconds(agent),
            }
            for agent in TERMINAL_AGENTS
        },
        "template_keeps_tools": model and model.template_keeps_tools,
        "template_keeps_calls": model and model.template_keeps_calls,
        "prompt_tokens_per_second": findings.tokens_a_second("prompt"),
        "output_tokens_per_second": findings.tokens_a_second("predicted"),
        "second_turn_hit_cache": findings.hits_cache,
        "tasks": [result.as_json() for result in findings.results],
    }
    print(json.dumps(document, indent=2))


def _speed(tokens: float | None) -> str:
    return _UNKNOWN if tokens is None else f"{tokens:,.{0 if tokens >= 10 else 1}f}"


def _duration(seconds: float) -> str:
    return f"about {seconds / 60:.0f} minutes" if seconds >= 90 else f"about {max(seconds, 1):.0f} s"
