"""Loads the config again when its file changes, or at SIGHUP. A faulty config leaves the old one in force."""

import asyncio
import contextlib

from proxy.config.load import ConfigError, Source
from proxy.config.schema import Listen
from proxy.observe.log import log
from proxy.server.app import Proxy
from proxy.server.config_warnings import warn_of_risks

_POLL_SECONDS = 0.4


async def reload_on_change(source: Source, loaded: bytes | None, proxy: Proxy, asked: asyncio.Event) -> None:
    """Watches the config until it is cancelled. `loaded` is the content in force, and `asked` forces a reload.

    It compares the file's content, which works through bind mounts, renames and symlinks alike. A change counts once
    two looks agree, and an empty file never does: both are an editor at work.
    """
    listen = proxy.router.config.listen
    previous = loaded
    while True:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_POLL_SECONDS if source.file else None):
                await asked.wait()
        try:
            content = source.read() if asked.is_set() or (source.file and source.file.is_file()) else None
        except ConfigError:
            content = None
        is_settled_change = content == previous and content not in (loaded, b"")
        if asked.is_set() or is_settled_change:
            asked.clear()
            loaded = content
            reload_config(source, content, proxy, listen)
        previous = content


def reload_config(source: Source, content: bytes | None, proxy: Proxy, listen: Listen) -> None:
    """Puts a config in force for new requests, or logs why not. The status page is told either way.

    `listen` is the address that the proxy started with, which only a restart changes.
    """
    try:
        config = source.load(content)
    except ConfigError as error:
        log.error("the config was not reloaded; the old rules stay", problems=error.problems)
        proxy.config_state.note_refusal(error.problems)
        return
    proxy.configure(config)
    proxy.config_state.note_reload(awaits_restart=config.listen != listen)
    log.info("config reloaded")
    warn_of_risks(config, listen)
    if config.listen != listen:
        log.warning("`listen` has changed, which takes a restart")
