"""What the planner takes from a connector, and what it gives back."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from keyengine.key import KeyChain

NULL_BLOCK = 0  # vLLM's stand-in for a block that a request does not hold


class Transfer(NamedTuple):
    """Move the KV of tokens [start, end)."""

    request_id: str
    session: str
    keys: KeyChain
    start: int
    end: int
    group_blocks: tuple[list[int], ...]  # for each KV group, from the request's first token
    options: dict[str, Any]

    @property
    def blocks(self) -> list[int]:
        """Those of the first KV group, which most models have alone."""
        return self.group_blocks[0]

    def blocks_from(self, token: int, block_size: int) -> set[int]:
        """The blocks that a load leaves unfilled if it gets no further than `token`."""
        if token >= self.end:
            return set()
        return set(self.blocks[token // block_size :]) - {NULL_BLOCK}


class Lookups(Protocol):
    def poll(self, session: str, keys: KeyChain, options: dict[str, Any]) -> int | None:
        """Start a lookup or go on with it. The tokens that it found and locked, once known."""

    def unlock_tail(self, session: str, start: int, end: int) -> None:
        """Unlock the tokens that a lookup found past the end of its load."""

    def settle(self, session: str, keys: KeyChain, unlock: int | None, loads: bool) -> None:
        """End a lookup, and unlock its first `unlock` tokens: None if it gave no answer yet."""


@dataclass(frozen=True)
class Policy:
    """LMCache's settings that say how much to move."""

    stores: bool
    stores_decode: bool
    priority_limit: int | None = None
    least_load: int = 0
    most_load: int = 0
    skips_last: int = 0
    flattens_tags: bool = False  # legacy names are in use, and a store respells their "/"
