"""How a cache files the KV groups of a chunk, and so which chunks a request can store.

A windowed or recurrent group holds only some of a request's tokens. LMCache copies whatever block
it is given, so a chunk that a group lacks would be stored as noise under a right name.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, Self

from keyengine.adapters.lmcache.transfers import NULL_BLOCK

Kept = Literal["all", "state"] | int  # as in the config's `kv_group_keeps`
Tables = tuple[list[int], ...]  # a request's blocks, for each KV group


class Group(NamedTuple):
    """One of vLLM's KV cache groups."""

    keeps: Kept
    block_size: int
    layers: tuple[str, ...] = ()

    @property
    def window(self) -> int | None:
        """How many of a hit's last tokens it loads. A state fills one block."""
        if self.keeps == "all":
            return None
        return self.block_size if self.keeps == "state" else self.keeps


class Run(NamedTuple):
    """Tokens [start, end) can be stored from these blocks."""

    start: int
    end: int
    blocks: Tables


def is_plain(groups: Sequence[Group]) -> bool:
    return [group.keeps for group in groups] == ["all"]


def alignment_of(groups: Sequence[Group]) -> int:
    """vLLM's hits, and LMCache's chunks, end at multiples of this."""
    return math.lcm(*(group.block_size for group in groups))


@dataclass(frozen=True)
class Grouping:
    """`objects` lists the groups in each object of a chunk. With none, one holds them all."""

    groups: tuple[Group, ...]
    chunk_size: int
    objects: tuple[tuple[int, ...], ...] = ()
    speculates: bool = False

    @classmethod
    def plain(cls, block_size: int, chunk_size: int) -> Self:
        return cls((Group("all", block_size),), chunk_size)

    @cached_property
    def is_plain(self) -> bool:
        return is_plain(self.groups)

    @cached_property
    def has_state(self) -> bool:
        return any(group.keeps == "state" for group in self.groups)

    def kept_by_objects(self) -> list[Kept]:
        """The groups of one object need the same number of chunks, so the first speaks for all."""
        return [self.groups[members[0]].keeps for members in self.objects]

    def up_to(self, blocks: Sequence[list[int]], end: int) -> Tables:
        """vLLM may take less of a hit than a whole chunk; the rest of that chunk goes nowhere."""
        tables = []
        for group, table in zip(self.groups, blocks, strict=True):
            count = -(-end // group.block_size)
            tables.append(table[:count])
            tables[-1] += [NULL_BLOCK] * (count - len(table))
        return tuple(tables)

    def held_blocks(self, blocks: Tables, start: int) -> list[int]:
        """Those of all groups from the token `start` on, less the null block."""
        return [
            block
            for group, table in zip(self.groups, blocks, strict=True)
            for block in table[start // group.block_size :]
            if block != NULL_BLOCK
        ]

    def storable(self, wanted: Run, state_ends: Collection[int]) -> Iterator[Run]:
        """The parts of `wanted` that the blocks really hold."""
        if self.is_plain:
            yield wanted
        elif self.objects:
            yield self._without_missing_objects(wanted, state_ends)
        else:
            yield from self._whole_chunks(wanted, state_ends)

    def _without_missing_objects(self, wanted: Run, state_ends: Collection[int]) -> Run:
        """LMCache leaves out an object whose blocks are all null."""
        blocks = tuple(map(list, wanted.blocks))
        for end in self._chunk_ends(wanted):
            for members in self.objects:
                if not all(self._holds(number, blocks, end, state_ends) for number in members):
                    for number in members:
                        self._blank(blocks[number], self.groups[number], end)
        return wanted._replace(blocks=blocks)

    def _whole_chunks(self, wanted: Run, state_ends: Collection[int]) -> Iterator[Run]:
        start = wanted.start
        numbers = range(len(self.groups))
        for end in self._chunk_ends(wanted):
            if not all(self._holds(number, wanted.blocks, end, state_ends) for number in numbers):
                if (last := end - self.chunk_size) > start:
                    yield Run(start, last, self.up_to(wanted.blocks, last))
                start = end
        if wanted.end > start:
            yield wanted._replace(start=start)

    def _holds(self, number: int, blocks: Tables, end: int, state_ends: Collection[int]) -> bool:
        """Whether a group has what a later request would need of the chunk before `end`."""
        group = self.groups[number]
        if group.keeps == "state" and end not in state_ends:
            return False
        tokens = min(group.window or self.chunk_size, self.chunk_size)
        first = (end - tokens) // group.block_size
        return NULL_BLOCK not in blocks[number][first : end // group.block_size]

    def _blank(self, table: list[int], group: Group, end: int) -> None:
        count = self.chunk_size // group.block_size
        last = end // group.block_size
        table[last - count : last] = [NULL_BLOCK] * count

    def _chunk_ends(self, run: Run) -> range:
        return range(run.start + self.chunk_size, run.end + 1, self.chunk_size)
