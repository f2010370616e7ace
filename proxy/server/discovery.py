"""The calls with which clients find models: the merged /v1/models, and Ollama's."""

import asyncio

from proxy.failure import Failure
from proxy.jsonio import Json
from proxy.plan import Planner
from proxy.server.bodies import request_text
from proxy.server.catalog import Catalog, find
from proxy.server.visit import Visit
from proxy.wire import models
from proxy.wire.body import Body

KEYLESS = ("/api/version", "/api/tags", "/api/show")  # VS Code sends no key with these
_MANAGEMENT = ("pull", "push", "create", "copy", "delete", "blobs")
_INSTEAD = {"generate": "/api/chat or /v1/completions", "embed": "/v1/embeddings", "embeddings": "/v1/embeddings"}


def merges_models(planner: Planner) -> bool:
    """Otherwise the one upstream's own list says it all, and comes at once."""
    upstreams = planner.config.upstreams.values()
    return len(upstreams) > 1 or bool(planner.aliases()) or any(u.models or u.max_concurrent for u in upstreams)


def refuse_unsupported(path: str) -> None:
    call = path.split("/")[2]
    if call in _MANAGEMENT:
        raise Failure(501, f"think-proxy does not manage models, so it has no /api/{call}. Do that on the upstream")
    if call in _INSTEAD:
        raise Failure(501, f"think-proxy has no /api/{call}. Use {_INSTEAD[call]}")


async def version(visit: Visit, catalog: Catalog) -> Json:
    return {"version": models.OLLAMA_VERSION}


async def tags(visit: Visit, catalog: Catalog) -> Json:
    return {"models": [models.tag(model) for model in (await catalog.models(visit.planner, visit)).values()]}


async def show(visit: Visit, catalog: Catalog) -> Json:
    body = Body(await request_text(visit, limit=2**16))  # anyone may ask
    name = body.model or body.get("name")
    if not (name and isinstance(name, str)):
        raise Failure.bad_field("model", "is required; /api/tags lists the models")
    model = find(await catalog.models(visit.planner, visit), name)
    return models.shown(await catalog.facts(visit.planner, model, visit))


async def running(visit: Visit, catalog: Catalog) -> Json:
    loaded = [model for model in (await catalog.models(visit.planner, visit)).values() if model.loaded]
    known = await asyncio.gather(*(catalog.facts(visit.planner, model, visit) for model in loaded))
    return {"models": list(map(models.running, loaded, known))}


async def merged_list(visit: Visit, catalog: Catalog) -> Json:
    found = (await catalog.models(visit.planner, visit)).values()
    data = [{"object": "model", "created": 0, "owned_by": m.upstream, **m.entry, "id": m.name} for m in found]
    return {"object": "list", "data": data}


OLLAMA_CALLS = {"/api/version": version, "/api/tags": tags, "/api/show": show, "/api/ps": running}
