"""Checks a hit against the model: one token is computed again on top of it, and compared.

A failure shows only that the store and this engine disagree. So the engine stops using the
entries, and neither deletes nor replaces them.
"""

import logging
import math
import random
import sys
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import Any, NamedTuple, TypeGuard

from keyengine.errors import ConfigError, IdentityError, printable, quote
from keyengine.key import SCHEMA, KeyChain

# By the format of the KV. docs/checking-hits.md has the measurements behind them.
TOLERANCES = {
    "float32": 0.001,
    "float16": 0.02,
    "bfloat16": 0.1,
    "float8_e4m3fn": 0.2,
    "float8_e5m2": 0.3,
}
FAILURES_TO_STOP = 5
RECENT_CHECKS = 100
_MOST_SUSPECTS = 1 << 18

_logger = logging.getLogger("keyengine")


class Verdict(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    UNDECIDED = "undecided"  # nothing could be compared, so the hit was not used


class Source(NamedTuple):
    """The entries that an engine trusts, or stops trusting, as a whole."""

    namespace: str
    schema: int


class Cut(NamedTuple):
    token: int  # the hit ends before it, and it is compared
    chunk: int


class Reading(NamedTuple):
    distance: float
    kv_format: str  # a name in TOLERANCES


class Compared(NamedTuple):
    """Some tokens' KV in one layer, in any order of axes, before and after it was computed."""

    stored: Any
    fresh: Any
    share: float = 1.0  # of the tokens that were computed again


def distance(layers: Iterable[Compared]) -> float:
    """The worst layer's change in a token's KV, over the size of a token's KV there."""
    import torch

    ratios = []
    for stored, fresh, share in layers:
        change = (fresh.float() - stored.float()).norm()
        size = fresh.float().norm() * math.sqrt(share)
        ratios.append(torch.where(change == 0, 0.0, change / size))
    worst = float(torch.stack(ratios).max())
    return math.inf if math.isnan(worst) else worst


def valid_rate(name: str, value: object) -> float:
    if not _is_number(value) or not 0 <= value <= 1:
        raise ConfigError(f"{name} is {quote(value)}; pass a share of the hits, from 0 to 1")
    return float(value)


def valid_tolerance(name: str, value: object) -> float | None:
    if value is None:
        return None
    if not _is_number(value) or not 0 < value <= sys.float_info.max:
        raise ConfigError(f"{name} is {quote(value)}; pass a distance above 0, such as 0.1")
    return float(value)


def suspect_entry() -> IdentityError:
    return IdentityError("its prefix is that of a hit that failed a check", reason="suspect_entry")


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


class Checker:
    """With no `tolerance` the KV's format decides. For one thread."""

    def __init__(
        self, rate: float, legacy_rate: float | None = None, tolerance: float | None = None
    ) -> None:
        self.counts: Counter[str] = Counter()
        self.stopped: set[Source] = set()
        self._rate = rate
        self._legacy_rate = rate if legacy_rate is None else legacy_rate
        self._tolerance = tolerance
        # An engine seeds the global generator, and its samples must not depend on ours.
        self._random = random.Random()
        self._suspects: dict[Source, set[str]] = {}
        self._recent: dict[Source, deque[bool]] = {}  # whether each check found a new fault

    def draw(self) -> float:
        """A request's lot, for `samples`. It keeps that however often it is looked up."""
        return self._random.random()

    def samples(self, lot: float, schema: int) -> bool:
        return lot < (self._rate if schema == SCHEMA else self._legacy_rate)

    def cut(self, hit: KeyChain, usable: range, media: Sequence[range] = ()) -> Cut | None:
        """A random chunk's last token among those that are `usable`, if there is one.

        A chunk that was honestly computed on top of a wrong one passes, so any must get its turn.
        A chunk with `media` is cut where one of them starts: on top of a wrong image, its own later
        tokens come out much as they were stored.
        """
        chunks = [
            number
            for number, (start, end) in enumerate(hit.spans)
            if max(start, usable.start) < min(end, usable.stop)
        ]
        if not chunks:
            return None
        chunk = self._random.choice(chunks)
        start, end = hit.spans[chunk]
        start = max(start, usable.start)
        end = min(end, usable.stop)
        runs = [run for run in media if run.start < end and run.stop > start]
        if not runs:
            return Cut(end - 1, chunk)
        token = max(self._random.choice(runs).start, usable.start)
        return Cut(token, sum(stop <= token for _, stop in hit.spans))

    def judge(
        self, request: str, source: Source, hit: KeyChain, cut: Cut | None, reading: Reading | None
    ) -> Verdict:
        """Count a sampled hit. If it failed, all its entries are suspect from now on."""
        if cut is None or reading is None:
            self.counts[Verdict.UNDECIDED.value] += 1
            return Verdict.UNDECIDED
        tolerance = self._tolerance or TOLERANCES[reading.kv_format]
        recent = self._recent.setdefault(source, deque(maxlen=RECENT_CHECKS))
        if reading.distance <= tolerance:
            recent.append(False)
            self.counts[Verdict.PASSED.value] += 1
            return Verdict.PASSED
        self.counts[Verdict.FAILED.value] += 1
        _logger.error(
            "%s failed its check and is computed anew: token %d, under the key %s, is at a "
            "distance of %.3g from what the model computes, and the tolerance is %g",
            request,
            cut.token,
            printable(hit.texts()[cut.chunk]),
            reading.distance,
            tolerance,
        )
        # Requests that were checked side by side on one bad entry show one fault.
        if not self.is_suspect(source, hit, cut.chunk):
            recent.append(True)
        self.suspect(source, hit)
        if sum(recent) >= FAILURES_TO_STOP or len(self._suspects[source]) > _MOST_SUSPECTS:
            self._stop(source)
        return Verdict.FAILED

    def suspect(self, source: Source, hit: KeyChain) -> None:
        """The fault may lie in any chunk before the compared one, and later ones stand on it."""
        self._suspects.setdefault(source, set()).update(hit.texts())

    def is_suspect(self, source: Source, keys: KeyChain, chunk: int = 0) -> bool:
        """Suspects lead their chains, so one that is none has none after it."""
        suspects = self._suspects.get(source)
        if not suspects or chunk >= len(keys):
            return False
        return keys.prefix(chunk + 1).texts()[chunk] in suspects

    def refusal(self, source: Source, keys: KeyChain, chunk: int = 0) -> IdentityError | None:
        """Why a request that would load from `chunk` on may neither read nor write this chain."""
        if source in self.stopped:
            return IdentityError(
                f"checks of schema {source.schema} failed repeatedly, so it is out of use",
                reason="repeated_failures",
            )
        return suspect_entry() if self.is_suspect(source, keys, chunk) else None

    def _stop(self, source: Source) -> None:
        if source not in self.stopped:
            self.stopped.add(source)
            _logger.critical(
                "checks keep failing, so until it restarts this engine neither reads nor writes "
                "schema %d entries for the namespace %s. Either they hold another model's KV, or "
                "this engine is not the model that it is named for. Nothing was deleted",
                source.schema,
                source.namespace,
            )
