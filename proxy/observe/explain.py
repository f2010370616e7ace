"""What the rules did to a request and its reply, in sentences for the inspector and for `replay`."""

from proxy.observe.tally import Tally

_REPAIRS = {
    "name": "its tool's name had the wrong case or a prefix",
    "quoted_value": "a value was in quotes where no string is allowed",
    "null_argument": "an optional argument was null, which it may not be",
    "repeated_call": "it was written more than once",
    "syntax": "its arguments were not quite JSON",
    "glued_calls": "several calls were glued into one",
}
_CUTS = {"budget": "passed its budget", "loop": "went round in a loop"}


def explain(tally: Tally) -> list[str]:
    sentences = []
    if tally.tools_as_text:
        sentences.append(
            "The tools went to the model as text, since its template or its server lacks them, or `tools_as_text` is"
            " `always`."
        )
    if tally.mends:
        sentences.append(f"The upstream refused the request as it came, so it was mended: {', '.join(tally.mends)}.")
    if tally.reply_start == "opened":
        sentences.append("The reply was read as starting in a thought, since the chat template opens the block.")
    elif tally.unopened_tag and tally.reply_start == "plain":
        sentences.append(f"The reply was read as the answer, but it has a {tally.unopened_tag} that nothing opened.")
    if tally.thought_cut:
        sentences.append(
            f"The thought {_CUTS[tally.thought_cut]}, so it was cut, and the model was asked again with thinking off."
        )
    if tally.start_matched is False:
        sentences.append("No start string ever matched, so the text was held, and then sent with nothing dropped.")
    if tally.recovered_calls:
        sentences.append(f"Calls that the model wrote as text were sent as tool calls: {tally.recovered_calls}.")
    sentences += [f"A call was repaired, since {_REPAIRS.get(repair, repair)}." for repair in tally.repairs]
    if tally.finish == "length":
        sentences.append("The reply was cut short, by the output limit or a full context.")
    return sentences + (tally.transcripts.reasons if tally.transcripts else [])
