"""Weighs a log, the store's memory of earlier ones, and the times of the store's entries."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import compress
from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from keyengine._util.batches import batched
from keyengine.engine import KeyEngine
from keyengine.key import Scope
from keyengine.legacy.lmcache_names import LMCacheScope
from keyengine.migration.coverage import Coverage, Standing
from keyengine.migration.deployment import Flatten, LegacyShare
from keyengine.migration.evidence import Evidence, Page, Sighting
from keyengine.migration.findings import Backing, Claim, Findings, tenant_of
from keyengine.migration.journal import Journal, Promotion
from keyengine.migration.script import Verdict
from keyengine.migration.spool import Spool, from_rows
from keyengine.migration.testimony import Testimony
from keyengine.stores import Entry
from keyengine.targets import StoredName, read_name, target_of

Batch = Sequence[tuple[Entry, StoredName]]
_BY_THE_LOG = int(Backing.LOG)  # quicker to read than a member of the enum
_UNTIMED = -inf
_ITEMS_A_PAGE = 20_000
_OTHER_DEPLOYMENT = Verdict(reason="other_deployment")


class _Earlier(NamedTuple):
    """A promotion of an earlier run, as the present log sees its source."""

    made: Promotion
    entry: bytes
    claim: Claim | None
    has_other_name: bool


def _doubt(standing: Standing, written: float | None, claim: Claim | None) -> str | None:
    """Why the log may not show who wrote an entry at that time."""
    if standing.gap or claim is None or written is None:
        return standing.gap or standing.outside
    if claim.earliest == _UNTIMED:
        return None
    return standing.outside or ("older_than_log" if written < claim.earliest else None)


def _key_of(sighting: Sighting) -> bytes:
    return sighting.entry + repr(sighting.written).encode()


class Case:
    """Hear the whole log, then `recall` and `settle`, before the first verdict."""

    def __init__(self, engine: KeyEngine, flatten: Flatten) -> None:
        self._engine = engine
        self.share = LegacyShare(engine, flatten)
        self.target = target_of(engine.config)
        self._speller = lru_cache(maxsize=4096)(self._new_speller)
        self.findings = Findings()
        self.testimony = Testimony(self.findings)
        self.coverage = Coverage()
        self._recalled: Spool[list[Sighting]] = Spool()
        self._remembered = self.findings.notes()
        self._news: Spool[Page] = Spool()
        self.is_settled = False
        self.is_older_than_log = False  # whether any entry is known to be
        self._may_be_anyone_s = False  # the log has unknown writers, and the store no times
        self.any_judged = self.any_matched = False
        self.undated = 0  # promoted on the log's word, with no proof that they fall in its time
        self.undated_contested = 0  # those of them that a bypassed request addresses
        self.unshown_earlier = 0  # earlier promotions whose writer the logs do not show

    def recall(self, evidence: Evidence, journal: Journal) -> None:
        flaws = self.findings.flaws
        for page in evidence.latest_first():
            self.testimony.recall(page.witnesses)
            self.coverage.recall(page)
            self._recalled.append(page.sightings)
            for entry in page.ambiguous:
                flaws.give(entry, "ambiguous_writer")
                self._remembered.set(entry)
        for entries in batched(self._contested(journal), _ITEMS_A_PAGE):
            self._news.append(Page(1, ambiguous=entries))
            for entry in entries:
                flaws.give(entry, "ambiguous_writer")

    def _contested(self, journal: Journal) -> Iterator[bytes]:
        """The journal is all that is left of a log that the first release applied."""
        for page in journal.pages():
            for made, entry, _, has_other_name in self._revisit(page):
                was_withdrawn = journal.predates_evidence and not made.version
                is_renamed = has_other_name and not self.testimony.reread.get(entry)
                if (was_withdrawn or is_renamed) and not self._remembered.get(entry):
                    yield entry

    def settle(self, batches: Iterable[Batch]) -> None:
        """`batches` are the store's entries. They are read only if their times matter."""
        findings = self.findings
        is_trusted = self.coverage.is_trusted
        if is_trusted:
            self._find_unshown(batches)
        only_unshown = is_trusted and not self._engine.clean_for_matches
        for witness in self.testimony.bypassed():
            findings.contest(witness, only_unshown=only_unshown)
        findings.flaws.spread(self.testimony.writers, "ambiguous_ancestor")
        self.is_settled = True

    def _find_unshown(self, batches: Iterable[Batch]) -> None:
        unshown = self.findings.unshown
        if self.coverage.has_limits:
            # An entry that is evicted by now may still be what a later chunk was computed on.
            for sightings in self._recalled:
                claims = self.findings.claims([each.entry for each in sightings])
                standings = self.coverage.standings([each.written for each in sightings])
                for sighting, claim, standing in zip(sightings, claims, standings, strict=True):
                    self._remembered.set(_key_of(sighting))
                    if reason := _doubt(standing, sighting.written, claim):
                        unshown.give(sighting.entry, reason)
            for sightings in batched(self._sight(batches), _ITEMS_A_PAGE):
                self._news.append(Page(1, sightings=sightings))
        if self.testimony.has_hits:
            self.findings.find_unexplained_hits(self.testimony.writers)
        self.is_older_than_log = "older_than_log" in unshown.given
        unshown.spread(self.testimony.writers, None)

    def _sight(self, batches: Iterable[Batch]) -> Iterator[Sighting]:
        for batch in batches:
            own = self.share.select(batch)
            times = [entry.modified for entry, _ in own.entries]
            facts = (own.ids, times, self.coverage.standings(times), self.findings.claims(own.ids))
            for found, written, standing, claim in zip(*facts, strict=True):
                if standing.is_after:
                    continue
                if written is None:
                    self._may_be_anyone_s |= standing.gap == "unknown_writer"
                    continue
                if reason := _doubt(standing, written, claim):
                    self.findings.unshown.give(found, reason)
                if reason or claim is None:
                    sighting = Sighting(found, written)
                    if not self._remembered.get(_key_of(sighting)):
                        yield sighting

    def news(self, *, trust_log: bool) -> Iterator[Page]:
        """What the store must remember of this run. The periods go last, after their witnesses."""
        yield from self._news
        yield from self.testimony.news()
        if (periods := self.coverage.news(trust_log=trust_log)) != Page(1):
            yield periods

    def judge(self, batch: Batch) -> list[Verdict]:
        self.any_judged |= bool(batch)
        own = self.share.select(batch)
        verdicts = self._verdicts(own.entries, own.ids)
        if len(verdicts) == len(batch):
            return verdicts
        rest = iter(verdicts)
        return [next(rest) if is_own else _OTHER_DEPLOYMENT for is_own in own.is_own]

    def _verdicts(self, batch: Batch, ids: list[bytes]) -> list[Verdict]:
        findings = self.findings
        times = [entry.modified for entry, _ in batch]
        claims = findings.claims(ids)
        flaws = findings.flaws.why_each(ids)
        unshown = findings.unshown.why_each(ids)
        standings = self.coverage.standings(times)
        reasons = list(map(self._refusal, ids, claims, flaws, unshown, times, standings))
        new_names = [
            self._new_name(name, claim) if claim and reason is None else None
            for (_, name), claim, reason in zip(batch, claims, reasons, strict=True)
        ]
        return from_rows(Verdict, zip(new_names, reasons, strict=True))

    def _refusal(
        self,
        entry: bytes,
        claim: Claim | None,
        flaw: str | None,
        unshown: str | None,
        written: float | None,
        standing: Standing,
    ) -> str | None:
        """Why the entry gets no new name."""
        if claim is None or not claim.hash:
            reason = flaw or self.findings.hints.why(entry)
            self.any_matched |= reason is not None
            return reason or "not_in_log"
        self.any_matched = True
        if flaw is not None:
            return flaw
        if not claim.backing:
            return "not_vouched"
        if standing.is_after:
            return "newer_than_log"
        if claim.backing == _BY_THE_LOG:
            if doubt := unshown or _doubt(standing, written, claim):
                return doubt
            if written is None or written < claim.sure_from:
                self.undated += 1
                self.undated_contested += self.findings.contested.get(entry) is not None
        return None

    def _new_speller(self, owner: bytes, old: Scope | LMCacheScope) -> Callable[[bytes], str]:
        scope = replace(self._engine.scope, tenant=tenant_of(owner))
        return self.target.speller(scope.for_shard(old.worker_id, old.layer, old.group))

    def _new_name(self, old: StoredName, claim: Claim) -> str:
        return self._speller(claim.owner, old.scope)(claim.hash)

    def _revisit(self, promotions: Iterable[Promotion]) -> Iterator[_Earlier]:
        known = [(made, name) for made in promotions if (name := read_name(made.source))]
        sources = [(Entry(made.source, made.source_form, 0), name) for made, name in known]
        own = self.share.select(sources)
        claims = self.findings.claims(own.ids)
        facts = zip(compress(known, own.is_own), own.ids, claims, strict=True)
        for (made, name), found, any_claim in facts:
            claim = any_claim if any_claim and any_claim.hash else None
            has_other_name = claim is not None and self._new_name(name, claim) != made.target
            yield _Earlier(made, found, claim, has_other_name)

    def contradicted(self, promotions: Sequence[Promotion]) -> list[Promotion]:
        """Those that there is evidence against. That a log is silent or short is none."""
        doubtful = []
        for made, found, claim, has_other_name in self._revisit(promotions):
            is_clean = self._engine.clean_for_matches and (
                claim is None or claim.backing == Backing.CLEAN_FOR
            )
            unshown = None if is_clean else self.findings.unshown.why(found)
            if has_other_name or self.findings.flaws.get(found) or unshown == "unknown_writer":
                doubtful.append(made)
            elif unshown or (not is_clean and self._may_be_anyone_s):
                self.unshown_earlier += 1
        return doubtful

    def close(self) -> None:
        for part in (self.findings, self.testimony, self._recalled, self._news):
            part.close()
