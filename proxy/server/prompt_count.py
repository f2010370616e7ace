"""A chat's prompt as an upstream would be sent it, and its size where that upstream can count it."""

import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

from proxy.failure import Failure
from proxy.jsonio import Json, dig, loads
from proxy.request.flow import flow
from proxy.request.plan import Plan
from proxy.wire.body import Body
from proxy.wire.models import Capabilities

Post = Callable[[str, Body], Awaitable[Any]]  # from a path and a body to the upstream's JSON answer


def first_body(plan: Plan, capabilities: Capabilities) -> Json:
    body: Json = loads(next(flow(plan, capabilities)).take_body())
    return body


async def rendered_prompt(plan: Plan, capabilities: Capabilities, post: Post) -> str | None:
    """llama-server shows the prompt that a request becomes, with any mends that it needs."""
    requests = flow(plan, capabilities)
    request = next(requests)
    with contextlib.suppress(Failure):
        while True:
            try:
                prompt = dig(await post("/apply-template", Body(request.take_body())), "prompt")
                return prompt if isinstance(prompt, str) else None
            except Failure as refusal:
                request = requests.send(refusal)
    return None


async def llamas_count(plan: Plan, capabilities: Capabilities, post: Post) -> int | None:
    with contextlib.suppress(Failure):
        if (prompt := await rendered_prompt(plan, capabilities, post)) is not None:
            text = Body({"model": capabilities.name, "content": prompt, "add_special": True})
            return len(tokens) if isinstance(tokens := dig(await post("/tokenize", text), "tokens"), list) else None
    return None
