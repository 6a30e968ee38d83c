"""One schema's unbounded cache, and its counts. A hit is never stored again, as in LMCache."""

from collections import Counter
from copy import deepcopy
from typing import Self

from msgspec import Struct

from keyengine.audit.cache import ChainCache, Hit
from keyengine.audit.report import Example, SchemaResult
from keyengine.audit.truth import Truth
from keyengine.key import SCHEMA
from keyengine.logs.footprint import ID_BYTES

_EXAMPLES_A_CAUSE = 3


class Served(Struct, gc=False):
    """What one request got from a lane."""

    scope: bytes
    ids: bytes
    hits: list[Hit]
    causes: list[str | None]  # for each chunk that hit, why it is wrong
    first_foreign: int | None  # the first chunk that was made for another identity


class Lane:
    def __init__(self, cache: ChainCache, schema: int) -> None:
        self.result = SchemaResult(schema)
        self._cache = cache
        self._examples: Counter[str] = Counter()

    def fork(self, prefix: bytes, number: int, schema: int) -> Self:
        """A lane that was the same as this one until request `number`."""
        fork = type(self)(self._cache.fork(prefix, number), schema)
        fork.result = deepcopy(self.result)
        fork.result.schema = schema
        fork._examples = self._examples.copy()
        return fork

    def serve(self, truth: Truth) -> Served:
        own = truth.footprint
        schema = self.result.schema
        if schema == SCHEMA:
            scope = (own.tenant or "").encode()
            ids = own.keys
        else:
            scope = own.legacy_suffix
            chain = own.substituted[schema] if own.substituted else own.tokens
            ids = chain[: own.legacy_chunks * ID_BYTES]
        hits = self._cache.hits(scope, ids)
        causes: list[str | None] = []
        first_foreign = taint = None
        for hit in hits:
            found = truth.differences(hit, schema)
            if first_foreign is None and any(found):
                first_foreign = hit.start + _first_wrong(found)
            if hit.run.taint:
                found = [cause or hit.run.taint for cause in found]
            if taint is None and any(found):
                taint = self._note_request(truth, hit, found)
            causes += found
        self.result.hits += len(causes)
        if taint is not None:
            self._count_wrong(causes)
        for run in truth.runs(ids, len(causes), taint):
            self._cache.store(scope, run)
        return Served(scope, ids, hits, causes, first_foreign)

    def _count_wrong(self, causes: list[str | None]) -> None:
        result = self.result
        for cause in filter(None, causes):
            result.wrong_hits += 1
            result.causes[cause] = result.causes.get(cause, 0) + 1

    def _note_request(self, truth: Truth, hit: Hit, causes: list[str | None]) -> str:
        """For a request's first wrong hit. Returns its cause."""
        at = _first_wrong(causes)
        cause = causes[at]
        assert cause is not None
        self.result.wrong_requests += 1
        if self._examples[cause] < _EXAMPLES_A_CAUSE:
            self._examples[cause] += 1
            reader = truth.writer.label.decode()
            writer = hit.run.writer.label.decode()
            self.result.examples.append(Example(cause, hit.start + at, reader, writer))
        return cause


def _first_wrong(causes: list[str | None]) -> int:
    return 0 if causes[0] else causes.index(next(filter(None, causes)))
