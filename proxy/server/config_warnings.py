"""Warns in the log of a config that is valid, but risky or of no use yet."""

import contextlib

from proxy.config.schema import Config, Listen
from proxy.observe.log import log
from proxy.server.origins import is_loopback
from proxy.upstream.upstreams import Upstreams


def warn_of_risks(config: Config, listen: Listen) -> None:
    """Warns of a proxy that is open to the network, and of recording. It is called at the start and at each reload.

    `listen` is the address in force, which a reload does not change.
    """
    if not is_loopback(listen.published_on or listen.host) and not config.auth.api_keys:
        log.warning("listening beyond loopback with no keys: whoever can reach it can use it; set auth.api_keys")
    if config.record:
        event = "recording is on: prompts and replies are written to files"
        log.warning(event, folder=config.record, most_bytes=config.limits.recorded_bytes)


async def warn_if_no_upstream_answers(config: Config) -> None:
    """Asks each upstream for its models at the start, and warns if none is up.

    It uses connections of its own, so that an upstream which starts a moment later is not remembered as down.
    """
    async with contextlib.aclosing(Upstreams()) as upstreams:
        listings = (await upstreams.catalog.listings(config)).values()
    if not any(listing.up for listing in listings):
        event = "no upstream answers yet; start the model server, or give its address with --upstream URL"
        log.warning(event, problems=[listing.failure.cause for listing in listings if listing.failure])
