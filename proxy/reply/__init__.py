"""Turns an upstream's bytes into the client's bytes, and decides whether the model is asked again. It does no I/O.

Where to read
-------------
    reply.py               The one reply that a client gets, and how to drive it
    tries.py               The list of tries. It asks retry_rules.py about each, and corrections.py merges their calls
    upstream_response.py   One try's response, with a choice_stream.py for each choice, which ends in a completion.py
    outcome.py             What the client gets of all the tries
    blocks.py              The order of the events that a client API's writer gets

How a reply begins
------------------
finding    What is known of how a *model's* replies begin, from a probe or the config: `Finding` in wire/models.py.
start      How *this* reply is read from its first token: `opened` (in a thought), `plain` (as the answer), or `unsure`
           (its text waits until a tag shows which). start.py derives it from the finding and the request, and hands it
           to the parser in an `Opening`. The log calls it `belief`. A client's *start strings* are another matter.

`opened` is only a value, of a finding, of a start and of the rule `think.opened`: the chat template has written the
opening tag, so the model writes `plan</think>Paris`.

How a reply ends
----------------
finish     A `finish_reason` on the wire: the upstream's, or the one that the client gets. The two may differ.
ending     Why a try stopped, as the proxy judges it: `Ending` in completion.py. The retry rules go by this.
text end   Whether the text is whole, which is all that filters and the check of calls need: `End` in text/pieces.py.

    What happened                            Upstream's finish   Ending        Text end
    ---------------------------------------  ------------------  ------------  -----------
    The model was done                       stop, tool_calls    stop          finished
    `[DONE]` came with no finish             none                stop          unexplained
    The output limit was reached             length              length        cut_short
    Only the usage shows that, amid a call   tool_calls          length        cut_short
    The server's filter stepped in           content_filter      filtered      cut_short

Otherwise `end` is a verb. A *reason* is only ever why the model is asked again: `Reason` in request/retry.py.

Calls
-----
parsed         The server sent it in `tool_calls`, in one or more *fragments*.
recovered      The model wrote it as text, and a filter made a call of it.
left as text   It looks like a call, but has gone out as part of the answer.
held           It waits, unsent, to be checked at the response's end. A held *retry* waits in the same way, as a whole.
faulty         It has a `problem`, which a retry tells the model of. Any other call is *valid*.
"""
