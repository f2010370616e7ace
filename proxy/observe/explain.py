"""What the rules did to a request and its reply, in sentences for the inspector and for `replay`."""

from proxy.reply.completion import Ending
from proxy.reply.stats import Stats
from proxy.reply.transcripts import ERROR_CHARACTERS

_REPAIRS = {
    "name": "its tool's name had the wrong case or a prefix",
    "quoted_value": "a value was in quotes where no string is allowed",
    "null_argument": "an optional argument was null, which it may not be",
    "repeated_call": "it was written more than once",
    "syntax": "its arguments were not quite JSON",
    "glued_calls": "several calls were glued into one",
}
FAULTS = {
    "invalid_call": "a call was not valid",
    "repeated_call": "it made a call whose result it already had",
    "call_demanded": "the client demanded a call, and it made none",
    "no_answer": "it brought neither an answer nor a call that could be sent",
    "call_as_text": "it wrote a call where that could also be an example",
    "colon": "it stopped after a colon",
    "not_corrected": "its calls left an earlier faulty one uncorrected",
    "declined": "it answered in words, and so declined to make the call",
}
_ENDINGS: dict[Ending | None, str] = {
    "length": "It was cut short, by the output limit or a full context.",
    "filtered": "The server's filter ended it.",
    "budget": "The thought passed its budget, so it was cut.",
    "loop": "The thought went round in a loop, so it was cut.",
}


def remaining_fault(stats: Stats) -> str:
    """Words the fault that the client's reply still has. It is empty if there is none."""
    return f"The reply still has a fault: {FAULTS[stats.fault]}" if stats.fault else ""


def explain(stats: Stats) -> list[str]:
    """Tells what was done to a request and its reply, and why. Where nothing was, the list is empty."""
    sentences = []
    if miss := stats.cache_miss:
        sentences.append(f"The server read much of the prompt again ({miss.cause}). {miss.detail}")
    if stats.latest.tools_as_text:
        cause = "its template or its server lacks them, or `tools_as_text` is `always`"
        sentences.append(f"The tools went to the model as text, since {cause}.")
    if mends := ", ".join(stats.latest.mends):
        sentences.append(f"The upstream refused the request as it came, so it was mended: {mends}.")
    if stats.reply_start == "opened":
        sentences.append("The reply was read as starting in a thought, since the chat template opens the block.")
    elif stats.unopened_tag and stats.reply_start == "plain":
        sentences.append(f"The reply was read as the answer, but it has a {stats.unopened_tag} that nothing opened.")
    sentences += _story(stats)
    if stats.start_matched is False:
        sentences.append("No start string ever matched, so the text was held, and then sent with nothing dropped.")
    if stats.recovered_calls:
        sentences.append(f"Calls that the model wrote as text were sent as tool calls: {stats.recovered_calls}.")
    sentences += [f"A call was repaired, since {_REPAIRS.get(repair, repair)}." for repair in stats.repairs]
    return sentences + (stats.transcripts.explanations if stats.transcripts else [])


def _story(stats: Stats) -> list[str]:
    """Tells what became of each try, and what the client got of them."""
    tries = stats.tries
    if len(tries) < 2:
        return [_ENDINGS[this_try.ending] for this_try in tries if this_try.ending in _ENDINGS]
    sentences = []
    for number, this_try in enumerate(tries, 1):
        parts = [f"It failed: {this_try.error}" if this_try.error else _ENDINGS.get(this_try.ending, "")]
        if this_try.fault == "declined":
            parts.append("The model answered in words, and so declined to make the call. Those words were not sent.")
        elif this_try.fault:
            since = "The model was asked again, since" if number < len(tries) else "It was not asked again, though"
            parts += [f"{since} {FAULTS[this_try.fault]}.", this_try.problem]
        if any(parts):
            sentences.append(" ".join(filter(None, [f"Try {number}:", *parts]))[:ERROR_CHARACTERS])
    if stats.used_try is tries[0]:
        got = "first try's error" if tries[0].ending == "unparsed" else "first reply"
        sentences.append(f"No further try did better, so the client got the {got}.")
    elif stats.used_try:
        useful = [this_try for this_try in tries if this_try.has_improved_reply or this_try is stats.used_try]
        brought = [str(tries.index(this_try) + 1) for this_try in useful]
        but = ", but a fault is left" if stats.fault else ""
        sentences.append(f"The client got what try {' and '.join(brought)} brought{but}.")
    return sentences
