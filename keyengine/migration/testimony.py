"""The witnesses of one run: those of its log, and those that the store remembers."""

from collections.abc import Iterator

import msgspec
from xxhash import xxh3_128_digest

from keyengine.migration.evidence import Page, Witness
from keyengine.migration.findings import Findings
from keyengine.migration.spool import Spool

_ENTRIES_A_PAGE = 20_000
_decode = msgspec.msgpack.Decoder(list[Witness]).decode


class _Witnesses:
    def __init__(self) -> None:
        self._spool: Spool[bytes] | None = None
        self._last: list[Witness] = []
        self._entries = 0

    def append(self, witness: Witness) -> None:
        self._last.append(witness)
        self._entries += len(witness.entries) + len(witness.suspects)
        if self._entries >= _ENTRIES_A_PAGE:
            self._spool = self._spool or Spool()
            self._spool.append(msgspec.msgpack.encode(self._last))
            self._last = []
            self._entries = 0

    def pages(self) -> Iterator[list[Witness]]:
        yield from map(_decode, self._spool or ())
        yield self._last

    def __iter__(self) -> Iterator[Witness]:
        for page in self.pages():
            yield from page

    def close(self) -> None:
        if self._spool is not None:
            self._spool.close()


def _content(witness: Witness) -> bytes:
    return xxh3_128_digest(msgspec.msgpack.encode(witness))


class Testimony:
    """A record that is read again replaces its earlier reading, so a config can be corrected."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._writers = _Witnesses()
        self._bypassed = _Witnesses()
        self._recalled_writers = _Witnesses()
        self._recalled_bypassed = _Witnesses()
        self._present = findings.notes()  # the content of each witness, by its id
        self._latest = findings.notes()  # the same, for the latest reading that the store has
        self._is_indexed = False
        self.reread = findings.notes()  # the entries of the readings that were replaced
        self.has_hits = False
        self.recalls_bypassed = False

    def add(self, witness: Witness) -> None:
        (self._bypassed if witness.bypassed else self._writers).append(witness)
        self.has_hits |= witness.loaded > 0

    def recall(self, witnesses: list[Witness]) -> None:
        """Call it after the last `add`, with the latest page first."""
        self._index()
        for witness in witnesses:
            content = _content(witness)
            newer = self._present.get(witness.id) or self._latest.get(witness.id)
            if self._latest.get(witness.id) is None:
                self._latest.set(witness.id, content)
            if newer is None:
                self._adopt(witness)
            elif newer != content:
                for entry in witness.entries:
                    self.reread.set(entry)

    def _index(self) -> None:
        if not self._is_indexed:
            self._is_indexed = True
            for witnesses in (self._writers, self._bypassed):
                for witness in witnesses:
                    self._present.set(witness.id, _content(witness))

    def _adopt(self, witness: Witness) -> None:
        self.has_hits |= witness.loaded > 0
        if witness.bypassed:
            self._recalled_bypassed.append(witness)
            self.recalls_bypassed = True
        else:
            self._recalled_writers.append(witness)
            self._findings.hear(witness)

    def writers(self) -> Iterator[Witness]:
        yield from self._writers
        yield from self._recalled_writers

    def bypassed(self) -> Iterator[Witness]:
        yield from self._bypassed
        yield from self._recalled_bypassed

    def news(self) -> Iterator[Page]:
        """What the store does not remember yet."""
        for witnesses in (self._writers, self._bypassed):
            for page in witnesses.pages():
                if self._latest.count:
                    page = [each for each in page if self._latest.get(each.id) != _content(each)]
                if page:
                    yield Page(1, witnesses=page)

    def close(self) -> None:
        for witnesses in (
            self._writers,
            self._bypassed,
            self._recalled_writers,
            self._recalled_bypassed,
        ):
            witnesses.close()
