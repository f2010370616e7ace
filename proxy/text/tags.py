"""A model's think tags, in each grouping that the filters look for. They are grouped once, not for each reply."""

from functools import lru_cache
from typing import NamedTuple

from proxy.text.scanner import Markers

Tags = tuple[tuple[str, str], ...]  # pairs of an opening and a closing tag
FENCES = ("```", "~~~")


class BlockTags(NamedTuple):
    """The tags that count inside one block. After `[THINK]`, only `[/THINK]` closes it, and `</think>` is text."""

    closers: Markers
    repeatable_openers: Markers  # at the block's start, these are markup too


NO_BLOCK_TAGS = BlockTags(Markers(()), Markers(()))


class TagSet:
    """Holds the markers for one list of tag pairs, as `(("<think>", "</think>"),)`. Get one through `tag_set`."""

    def __init__(self, tags: Tags) -> None:
        openers = tuple(tag for tag, _ in tags)
        closers = tuple(tag for _, tag in tags)
        self.openers, self.closers, self.all = Markers(openers), Markers(closers), Markers(openers + closers)
        self.and_fences = Markers(openers + closers + FENCES)
        self.in_any_block = BlockTags(self.closers, self.openers)  # where the tag that opened it is not known
        self.in_block_opened_by = {
            opener: BlockTags(
                Markers(tuple(closer for start, closer in tags if start == opener)),
                Markers(() if opener in closers else (opener,)),
            )
            for opener in openers
        }


tag_set = lru_cache(maxsize=64)(TagSet)
