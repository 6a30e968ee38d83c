"""An unbounded cache of chains. It holds runs of chunks, each under the id of its first.

An id stands for all chunks before it too. So a chain either goes on in the run that it is in, or
at the head of another, and a request costs a few lookups however long it is.
"""

import math
from typing import NamedTuple, Self

import msgspec
from msgspec import Struct

from keyengine._util.seen import SeenKeys
from keyengine.logs.facts import PluginUse
from keyengine.logs.footprint import ID_BYTES

# A hit on a run's first chunk reads the whole run.
LONGEST_RUN = 64
_MOST_HOT = 4096


class Writer(Struct, array_like=True, gc=False):
    """Where a request stands in the log."""

    number: int
    label: bytes


class Run(Struct, array_like=True, omit_defaults=True, gc=False):
    """Chunks in a row that one request stored, all under one identity."""

    ids: bytes
    writer: Writer
    identity: bytes = b""
    tokens: bytes = b""
    taint: str | None = None  # the cause of the wrong hit that it was computed on top of
    ahead: bytes = b""
    overlap: int | None = None
    plugins: tuple[PluginUse, ...] = ()


class Hit(Struct, gc=False):
    """A request's chunks [start, end) are the first of `run`."""

    run: Run
    start: int
    end: int


class _Inherited(NamedTuple):
    prefix: bytes
    before: float  # the number of the first request whose runs are not inherited


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Run).decode


class ChainCache:
    """Caches can share one `SeenKeys`, each under a `prefix` of one byte."""

    def __init__(self, seen: SeenKeys, prefix: bytes) -> None:
        self._seen = seen
        self._prefix = prefix
        self._layers = [_Inherited(prefix, math.inf)]
        self._hot: dict[bytes, Run] = {}

    def fork(self, prefix: bytes, number: int) -> Self:
        """A cache that holds what this one did before request `number`. Nothing is copied."""
        fork = type(self)(self._seen, prefix)
        fork._layers += [_Inherited(each.prefix, min(each.before, number)) for each in self._layers]
        return fork

    def hits(self, scope: bytes, ids: bytes) -> list[Hit]:
        """The longest prefix of the chain `ids` that is stored under `scope`."""
        hits = []
        at = 0
        length = len(ids)
        while at < length:
            head = scope + ids[at : at + ID_BYTES]
            run = self._hot.get(head) or self._find(head)
            if run is None:
                break
            end = at + _common_length(run.ids, ids, at)
            hits.append(Hit(run, at // ID_BYTES, end // ID_BYTES))
            at = end
        return hits

    def _find(self, head: bytes) -> Run | None:
        for prefix, before in self._layers:
            found = self._seen.find(prefix + head)
            if found is not None and (run := _decode(found)).writer.number < before:
                if len(self._hot) >= _MOST_HOT:
                    self._hot.clear()
                self._hot[head] = run
                return run
        return None

    def store(self, scope: bytes, run: Run) -> None:
        self._seen.add(self._prefix + scope + run.ids[:ID_BYTES], _encode(run))


def _common_length(stored: bytes, ids: bytes, at: int) -> int:
    if ids.startswith(stored, at):
        return len(stored)
    length = ID_BYTES
    while ids.startswith(stored[length : length + ID_BYTES], at + length):
        length += ID_BYTES
    return length
