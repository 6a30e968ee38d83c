"""What a producer says about a request."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import force_setattr

from keyengine.request.limits import check_position
from keyengine.request.values import Value


class ExtraKey(Struct, frozen=True):
    """`value` decides the KV of tokens [start, end). Without `end`, of all from `start` on."""

    value: Value
    start: int = 0
    end: int | None = None

    def __post_init__(self) -> None:
        force_setattr(self, "start", check_position("extra key start", self.start))
        if self.end is not None:
            # A span of the longest length may start at the last position.
            end = check_position("extra key end", self.end, least=self.start + 1, most=2**33)
            force_setattr(self, "end", end)


class EncodedKey(NamedTuple):
    """An `ExtraKey` as the engine holds it: attributed to its producer, with its value encoded."""

    producer: str
    value: bytes
    start: int
    end: int | None


# From a tuple of its fields. It takes a third of the time of the class's own constructor.
encoded_key: Callable[[tuple[str, bytes, int, int | None]], EncodedKey] = partial(
    tuple.__new__, EncodedKey
)
