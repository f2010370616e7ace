"""Where a request's time went: its waits and its tries, in order, for the inspector."""

from proxy.jsonio import Json
from proxy.observe.explain import FAULTS
from proxy.observe.record import Record, Wait, WaitKind, milliseconds
from proxy.reply.tries import Try

_WAITS: dict[WaitKind, str] = {
    "queue": "In the queue of",
    "loading": "Loading the model on",
    "probe": "Probe of",
    "read_ahead": "Reading ahead on",
    "failover": "Failover from",
}
_ENDINGS = {
    "length": "cut short",
    "filtered": "filtered",
    "budget": "cut at the budget",
    "loop": "cut as a loop",
}


def timeline(record: Record) -> list[Json]:
    """Gives a row for each step, with its `name`, `began_ms`, `duration_ms` and `result`. A try has its tokens too."""
    steps = [_wait_step(record, wait) for wait in record.waits]
    failed_over_at = max((wait.ended or 0 for wait in record.waits if wait.kind == "failover"), default=0)
    for number, this_try in enumerate(record.stats.tries, 1):
        if this_try.began >= failed_over_at:  # an earlier one is part of the failover
            about = {"name": f"Try {number}", "began_ms": milliseconds(this_try.began - record.began)}
            steps.append(record.about_try(this_try) | about | {"result": _result(record, this_try)})
    return sorted(steps, key=lambda step: step["began_ms"])


def _wait_step(record: Record, wait: Wait) -> Json:
    return {
        "name": f'{_WAITS[wait.kind]} "{wait.upstream}"',
        "began_ms": milliseconds(wait.began - record.began),
        "duration_ms": milliseconds((wait.ended or record.end_or_now()) - wait.began),
        "result": wait.result if wait.ended else "running",
    }


def _result(record: Record, this_try: Try) -> str:
    """Words how a try ended, in a few words for its row."""
    if this_try.ending is None:
        return "running" if record.duration is None else "not finished"
    parts = [this_try.error, _ENDINGS.get(this_try.ending), FAULTS.get(this_try.fault or "")]
    return "; ".join(filter(None, parts)) or "fine"
