"""The prompts that each upstream has read lately, as hashes, to tell why it reads one again."""

import time

from proxy.upstream.recent import Recent
from proxy.wire.body import Body
from proxy.wire.cache_miss import CacheMiss, ReadPrompt, miss_in_a_new_conversation, miss_within_a_conversation
from proxy.wire.outline import OpeningHashes, Outline, opening_hashes_of
from proxy.wire.servers import Server

_MOST_PROMPTS = 64
_SHOWN_SECONDS = 24 * 3600  # for which the status page tells of a rivalry


class ReadPrompts:
    """The latest prompt of each conversation, and the latest with each set of tools.

    `server/prompt_cache.py` notes prompts here, and `wire/cache_miss.py` compares two of them. A *rivalry* is when
    conversations take each other's place in the server's cache.
    """

    def __init__(self) -> None:
        self._by_conversation = Recent[ReadPrompt](_MOST_PROMPTS)
        self._by_tools = Recent[ReadPrompt](_MOST_PROMPTS)
        self._openings = Recent[OpeningHashes](_MOST_PROMPTS)  # which would take long to work out for each request
        self._latest_conversation: dict[str, int] = {}  # by URL
        self._rivalries: dict[str, tuple[float, str]] = {}  # by URL: the time of the latest, and the advice

    def note(
        self, url: str, server: Server, conversation: int, body: Body, outline: Outline, tokens: int, cached: int
    ) -> CacheMiss | None:
        """Remembers a prompt, and says why so little of it was cached, if that is so."""
        conversation_key = (url, outline.model, conversation)
        tools_key = (url, outline.model, outline.tools)
        earlier = self._by_conversation.get(conversation_key)
        is_same_turn = earlier is not None and earlier.outline.last_question == outline.last_question
        tokens_at_question = earlier.tokens_at_question if earlier and is_same_turn else tokens
        now = ReadPrompt(outline, self._opening(body, outline), tokens, tokens_at_question)
        miss = None
        if earlier:
            miss = miss_within_a_conversation(earlier, now, body, cached, self._if_lost(url, server, conversation))
        elif outline.tools is not None and (with_same_tools := self._by_tools.get(tools_key)):
            miss = miss_in_a_new_conversation(with_same_tools, now, body, cached)
        if miss and miss.is_rivalry:
            self._rivalries[url] = time.monotonic(), miss.detail
        self._by_conversation.put(conversation_key, now)
        self._by_tools.put(tools_key, now)
        if not outline.is_side_request:
            self._latest_conversation[url] = conversation
        return miss

    def rivalry(self, url: str) -> str | None:
        """Gives advice if conversations at this upstream have taken each other's cache lately."""
        latest, advice = self._rivalries.get(url, (float("-inf"), None))
        return advice if time.monotonic() < latest + _SHOWN_SECONDS else None

    def forget_rivalry(self, url: str) -> None:
        """Drops the advice for a server that was seen down, since it may come back with other flags."""
        self._rivalries.pop(url, None)

    def _opening(self, body: Body, outline: Outline) -> OpeningHashes:
        """Gives the hashes of a prompt's tools and instructions, which are worked out once for all that share them."""
        key = (outline.tools, outline.instructions)
        opening = self._openings.get(key)
        if not opening:
            opening = opening_hashes_of(body)
            self._openings.put(key, opening)
        return opening

    def _if_lost(self, url: str, server: Server, conversation: int) -> CacheMiss:
        """Gives the explanation to use if the prompt has not changed, and yet the server has read it again."""
        if self._latest_conversation.get(url, conversation) != conversation:
            advice = f"Conversations take each other's cache. To keep them apart, {server.how_to_keep_caches_apart}."
            return CacheMiss("lost_by_server", advice, is_rivalry=True)
        advice = (
            f"Nothing has changed, but the server has lost it. Unless it was restarted, {server.how_to_cache_more}."
        )
        return CacheMiss("lost_by_server", advice)
