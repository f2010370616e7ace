"""A chat's prompt as an upstream would be sent it, and its size where that upstream can count it (rule A3)."""

import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

from proxy.failure import Failure
from proxy.jsonio import Json, dig, loads
from proxy.request.flow import flow
from proxy.request.plan import Plan
from proxy.wire.body import Body
from proxy.wire.models import Traits

Post = Callable[[str, Body], Awaitable[Any]]  # from a path and a body to the upstream's JSON answer


def first_body(plan: Plan, traits: Traits) -> Json:
    body: Json = loads(next(flow(plan, traits)).take_body())
    return body


async def rendered_prompt(plan: Plan, traits: Traits, post: Post) -> str | None:
    """llama-server shows the prompt that a request becomes, with any mends that it needs."""
    asks = flow(plan, traits)
    ask = next(asks)
    with contextlib.suppress(Failure):
        while True:
            try:
                prompt = dig(await post("/apply-template", Body(ask.take_body())), "prompt")
                return prompt if isinstance(prompt, str) else None
            except Failure as refusal:
                ask = asks.send(refusal)
    return None


async def llamas_count(plan: Plan, traits: Traits, post: Post) -> int | None:
    with contextlib.suppress(Failure):
        if (prompt := await rendered_prompt(plan, traits, post)) is not None:
            text = Body({"model": traits.name, "content": prompt, "add_special": True})
            return len(tokens) if isinstance(tokens := dig(await post("/tokenize", text), "tokens"), list) else None
    return None
