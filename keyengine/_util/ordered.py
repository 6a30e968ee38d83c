"""Keeps a list in order as items arrive, one at a time or all at once."""

from bisect import insort
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

_Item = TypeVar("_Item")


def insert_all(
    items: list[_Item], added: Sequence[_Item], key: Callable[[_Item], Any] | None = None
) -> None:
    """Among equal items, the later one stands last."""
    if 8 * len(added) > len(items):
        items += added
        items.sort(key=key)
        return
    for item in added:
        insort(items, item, key=key)  # type: ignore[arg-type]
