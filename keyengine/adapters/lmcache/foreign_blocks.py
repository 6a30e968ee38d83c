"""Blocks whose KV keyengine cannot vouch for, such as those that another connector loaded.

vLLM's prefix cache hands them to later requests, so the mark stays until a block is written anew.
"""

from collections.abc import Iterable

from keyengine.adapters.lmcache.transfers import NULL_BLOCK


class ForeignBlocks:
    def __init__(self) -> None:
        self._blocks: set[int] = set()

    def __bool__(self) -> bool:
        return bool(self._blocks)

    def holds_any(self, blocks: Iterable[int]) -> bool:
        return bool(self._blocks) and not self._blocks.isdisjoint(blocks)

    def note_written(self, blocks: Iterable[int], *, is_foreign: bool) -> None:
        if is_foreign:
            self._blocks.update(blocks)
            self._blocks.discard(NULL_BLOCK)
        elif self._blocks:
            self._blocks.difference_update(blocks)
