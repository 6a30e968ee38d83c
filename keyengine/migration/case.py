"""Weighs a log, the store's memory of earlier ones, and the times of the store's entries."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from keyengine._util.batches import batched
from keyengine.engine import KeyEngine
from keyengine.migration.coverage import Coverage, Standing
from keyengine.migration.deployment import Flatten, LegacyShare
from keyengine.migration.evidence import Evidence, Page, Sighting
from keyengine.migration.findings import Backing, Claim, Findings
from keyengine.migration.journal import Journal, Promotion
from keyengine.migration.script import Verdict
from keyengine.migration.spool import Spool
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
        scope = engine.scope
        self._speller = lru_cache(maxsize=4096)(
            lambda tenant, *at: self.target.speller(replace(scope, tenant=tenant).for_shard(*at))
        )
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
                for sighting in sightings:
                    self._remembered.set(_key_of(sighting))
                    claim = self.findings.claim(sighting.entry)
                    standing = self.coverage.standing(sighting.written)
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
            for (entry, _), found in zip(batch, self.share.ids_of(batch), strict=True):
                written = entry.modified
                standing = self.coverage.standing(written)
                if found is None or standing.is_after:
                    continue
                if written is None:
                    self._may_be_anyone_s |= standing.gap == "unknown_writer"
                    continue
                claim = self.findings.claim(found)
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
        return [
            _OTHER_DEPLOYMENT if found is None else self._verdict(entry, name, found)
            for (entry, name), found in zip(batch, self.share.ids_of(batch), strict=True)
        ]

    def _verdict(self, entry: Entry, name: StoredName, found: bytes) -> Verdict:
        findings = self.findings
        claim = findings.claim(found)
        flaw = findings.flaws.why(found)
        if claim is None or not claim.hash:
            reason = flaw or findings.hints.why(found)
            self.any_matched |= reason is not None
            return Verdict(reason=reason or "not_in_log")
        self.any_matched = True
        if flaw is not None:
            return Verdict(reason=flaw)
        if not claim.backing:
            return Verdict(reason="not_vouched")
        written = entry.modified
        standing = self.coverage.standing(written)
        if standing.is_after:
            return Verdict(reason="newer_than_log")
        if claim.backing == _BY_THE_LOG:
            if doubt := findings.unshown.why(found) or _doubt(standing, written, claim):
                return Verdict(reason=doubt)
            if written is None or written < claim.sure_from:
                self.undated += 1
                self.undated_contested += findings.contested.get(found) is not None
        return Verdict(self._new_name(name, claim))

    def _new_name(self, old: StoredName, claim: Claim) -> str:
        shard = old.scope
        spell = self._speller(claim.tenant, shard.worker_id, shard.layer, shard.group)
        return spell(claim.hash)

    def _revisit(self, promotions: Iterable[Promotion]) -> Iterator[_Earlier]:
        known = [(made, name) for made in promotions if (name := read_name(made.source))]
        sources = [(Entry(made.source, made.source_form, 0), name) for made, name in known]
        for (made, name), found in zip(known, self.share.ids_of(sources), strict=True):
            if found is not None:
                claim = self.findings.claim(found)
                claim = claim if claim and claim.hash else None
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
