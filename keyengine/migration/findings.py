"""What the witnesses show of each legacy entry. Past a limit it lives on disk, so any log fits.

An entry is sound only if every request that addresses it agrees on its schema 2 key, and the same
holds for every chunk before it: KV computed on top of a wrong hit is wrong too.
"""

import struct
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from itertools import repeat
from math import inf

from msgspec import Struct

from keyengine._util.digests import split
from keyengine._util.seen import SeenKeys
from keyengine.migration.coverage import CLOCK_SECONDS, earliest_write
from keyengine.migration.evidence import MARK_BYTES, Witness

Witnesses = Callable[[], Iterable[Witness]]  # each call is a new pass

_MOST_IN_MEMORY = 1_250_000
_TIME = struct.Struct("<d")
_NO_TENANT = bytes(12)
# A claim is packed as its mark, then this, then its tenant and its hash.
_TERM_CODES = "Bdd"  # backing, earliest, sure_from
_TERMS = struct.Struct(f"<{_TERM_CODES}")
_MARK = slice(MARK_BYTES)
_NAME = slice(MARK_BYTES + _TERMS.size, None)
_BEFORE_THE_HASH = struct.Struct(f"<{MARK_BYTES}x{_TERM_CODES}{len(_NO_TENANT)}s")
_unpack_claim: Callable[[bytes], tuple[int, float, float, bytes]] = _BEFORE_THE_HASH.unpack_from
_HASH = slice(_BEFORE_THE_HASH.size, None)


class Backing(IntEnum):
    """Whose word there is that nobody else wrote an entry."""

    NONE = 0
    LOG = 1
    CLEAN_FOR = 2


class Claim(Struct, gc=False):
    """What the requests that address an entry agree on."""

    backing: int
    earliest: float  # none of them wrote before; -inf if one has no time
    sure_from: float  # the same with no allowance for long requests; inf if none has a time
    owner: bytes  # see `tenant_of`
    hash: bytes  # as `Target.hashes` gives it; empty unless the present log names the entry


def tenant_of(owner: bytes) -> str | None:
    return None if owner == _NO_TENANT else owner.hex()


class Notes:
    """A value for some of the entries. All notes share one table, and so one bound on memory."""

    def __init__(self, table: SeenKeys, prefix: bytes) -> None:
        self._table = table
        self._prefix = prefix
        self.count = 0

    def get(self, entry: bytes) -> bytes | None:
        return self._table.find(self._prefix + entry) if self.count else None

    def set(self, entry: bytes, value: bytes = b"+") -> None:
        self._table.add(self._prefix + entry, value)
        self.count += 1


class Reasons(Notes):
    """The first reason that was given for each entry."""

    def __init__(self, table: SeenKeys, prefix: bytes) -> None:
        super().__init__(table, prefix)
        self.given: set[str] = set()

    def why(self, entry: bytes) -> str | None:
        reason = self._table.find(self._prefix + entry) if self.count else None
        return None if reason is None else reason.decode()

    def why_each(self, entries: Sequence[bytes]) -> list[str | None]:
        return list(map(self.why, entries)) if self.count else [None] * len(entries)

    def give(self, entry: bytes, reason: str) -> None:
        if self.get(entry) is None:
            self.set(entry, reason.encode())
            self.given.add(reason)

    def spread(self, witnesses: Witnesses, inherited: str | None) -> None:
        """Give each entry that follows one of these the reason `inherited`, or else that one's."""
        before = 0
        # A segment follows different ones in different prompts, so one pass may not be enough.
        while self.count > before:
            before = self.count
            for witness in witnesses():
                reason = None
                for entry in witness.entries:
                    if reason is None:
                        reason = self.why(entry)
                    else:
                        self.give(entry, inherited or reason)


class Findings:
    def __init__(self) -> None:
        self._table = SeenKeys(_MOST_IN_MEMORY)
        self._kinds = 0
        # What no declaration overrules.
        self.flaws = Reasons(self._table, self._new_prefix())
        # The log lacks their writer, or that of a chunk before them.
        self.unshown = Reasons(self._table, self._new_prefix())
        # A bypassed request addresses them, but by the log's word no stock node served its like.
        self.contested = self.notes()
        # For entries of which nothing else is known.
        self.hints = Reasons(self._table, self._new_prefix())

    def _new_prefix(self) -> bytes:
        """One byte, so that a key with it has another length than any bare entry id."""
        self._kinds += 1
        return bytes([self._kinds])

    def notes(self) -> Notes:
        return Notes(self._table, self._new_prefix())

    def hear(
        self,
        witness: Witness,
        hashes: Sequence[bytes] = (),
        tenant: str | None = None,
        backing: Backing = Backing.NONE,
    ) -> None:
        """Count `witness` as a possible writer. Only with `hashes` can it give new names."""
        began = witness.ended if witness.started is None else witness.started
        earliest = earliest_write(witness.started, witness.ended)
        sure_from = inf if began is None else began - CLOCK_SECONDS
        terms = _TERMS.pack(backing, earliest, sure_from)
        owner = _NO_TENANT if tenant is None else bytes.fromhex(tenant)
        marks = split(witness.marks, MARK_BYTES)
        between = terms + owner
        claims = list(map(between.join, zip(marks, hashes or repeat(b""), strict=False)))
        held = self._table.add_new(witness.entries, claims)
        if held != claims:
            for entry, mark, earlier in zip(witness.entries, marks, held, strict=False):
                if not earlier.startswith(mark):
                    self.flaws.give(entry, "ambiguous_writer")
                elif (joined := _joined(earlier, backing, earliest, sure_from)) != earlier:
                    self._table.add(entry, joined)
        for entry in witness.entries[len(marks) :]:
            self.flaws.give(entry, witness.doubt)
        for entry, reason in witness.suspects:
            self.flaws.give(entry, reason)

    def claims(self, entries: Iterable[bytes]) -> list[Claim | None]:
        return [
            Claim(*_unpack_claim(packed), packed[_HASH]) if packed else None
            for packed in self._table.find_each(entries)
        ]

    def contest(self, bypassed: Witness, *, only_unshown: bool) -> None:
        """A stock node would have let this request write, and the log may not cover that node."""
        for index, entry in enumerate(bypassed.entries):
            packed = self._table.find(entry)
            if packed is not None and packed[_MARK] == bypassed.mark(index):
                continue
            if not only_unshown or self.unshown.get(entry):
                self.flaws.give(entry, "bypassed_writer")
            elif packed is not None:
                self.contested.set(entry)

    def find_unexplained_hits(self, writers: Witnesses) -> None:
        """An entry that a request loaded before any logged one wrote it is older than the log."""
        first_hits = self.notes()
        for witness in writers():
            time = inf if witness.ended is None else witness.ended
            for entry in witness.entries[: witness.loaded]:
                if time <= _time(first_hits.get(entry)):
                    first_hits.set(entry, _TIME.pack(time))
        explained = self.notes()
        for witness in writers():
            time = earliest_write(witness.started, witness.ended)
            for entry in witness.entries[witness.loaded :]:
                if (hit := first_hits.get(entry)) and time <= _time(hit):
                    explained.set(entry)
        for witness in writers():
            for entry in witness.entries[: witness.loaded]:
                if not explained.get(entry):
                    self.unshown.give(entry, "older_than_log")

    def close(self) -> None:
        self._table.__exit__()


def _joined(packed: bytes, backing: int, earliest: float, sure_from: float) -> bytes:
    """One more witness agrees. The first gave the name: those of the present log come first."""
    its_backing, its_earliest, its_sure_from = _TERMS.unpack_from(packed, MARK_BYTES)
    if backing <= its_backing and earliest >= its_earliest and sure_from >= its_sure_from:
        return packed
    terms = _TERMS.pack(
        max(backing, its_backing), min(earliest, its_earliest), min(sure_from, its_sure_from)
    )
    return packed[_MARK] + terms + packed[_NAME]


def _time(packed: bytes | None) -> float:
    return inf if packed is None else float(_TIME.unpack(packed)[0])
