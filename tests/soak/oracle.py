"""Which chunks hold the same KV. It imports nothing of the library, and hashes and encodes nothing.

- In a chain, two chunks are the same if their weights are, and all that has begun by the end of
  their lookahead: the tokens, and each influence on them at its absolute place.
- Two segments are the same if their weights are, their tokens with the lookahead, and each
  influence on those, as seen from the segment's start.

Each identity gets a number, by which it is compared exactly.
"""

import math
from typing import NamedTuple

from soak.meaning import TRIGGER


class Chunks(NamedTuple):
    spans: list[tuple[int, int]]
    identities: list[int]
    influenced: int  # how many bring in more than tokens


class Oracle:
    def __init__(self):
        self._identities = {}
        self._causes = {}

    def chunks(self, model, prompt):
        weights = self._identities.setdefault(model.weights, len(self._identities))
        causes = self._causes
        # The next to begin is the last, and the first never begins.
        waiting = [(math.inf, math.inf, 0)]
        for cause, start, end in influences(model, prompt):
            waiting.append((start, end, causes.setdefault(cause, len(causes))))
        waiting.sort(reverse=True)
        cut = self._chain if model.weights.separator is None else self._segments
        return cut(model, prompt.tokens, weights, waiting)

    def _chain(self, model, tokens, weights, waiting):
        size = model.weights.chunk_size
        ahead = model.weights.lookahead
        ends = list(range(size, len(tokens) - ahead + 1, size))
        if model.keys_tail and not ahead and len(tokens) % size:
            ends.append(len(tokens))
        known = self._identities
        identities = []
        so_far = weights
        seen = influenced = 0
        next_start = waiting[-1][0]
        for end in ends:
            horizon = end + ahead
            begun = ()
            if next_start < horizon:
                influenced += 1
                while waiting[-1][0] < horizon:
                    begun += waiting.pop()
                next_start = waiting[-1][0]
            so_far = known.setdefault((so_far, tokens[seen:horizon], begun), len(known))
            identities.append(so_far)
            seen = horizon
        return Chunks(list(zip([0, *ends], ends, strict=False)), identities, influenced)

    def _segments(self, model, tokens, weights, waiting):
        separator = model.weights.separator
        known = self._identities
        spans = []
        identities = []
        active = []
        start = influenced = 0
        for piece in tokens.split(separator):
            end = start + len(piece)
            horizon = end + model.weights.lookahead
            if piece and horizon <= len(tokens):
                while waiting[-1][0] < horizon:
                    active.append(waiting.pop())
                active = [each for each in active if each[1] > start]
                # Where an endless influence began, before the segment, makes no difference to it.
                seen_from_here = [
                    (
                        0 if last == math.inf and first < start else first - start,
                        last - start,
                        cause,
                    )
                    for first, last, cause in active
                ]
                identity = (weights, tokens[start:horizon], *sorted(seen_from_here))
                identities.append(known.setdefault(identity, len(known)))
                spans.append((start, end))
                influenced += bool(active)
            start = end + len(separator)
        return Chunks(spans, identities, influenced)


def influences(model, prompt):
    """(cause, start, end) for all but tokens that changes KV."""
    for item in prompt.media:
        yield ("media", model.media_engine, item.label), item.offset, item.offset + item.length
    if lora := prompt.lora:
        yield ("lora", lora.is_digest, lora.label), lora.start, math.inf
    if prompt.salt:
        yield ("salt", prompt.salt), 0, math.inf
    if prompt.tags:
        yield ("tags", prompt.tags), 0, math.inf
    for position, row in enumerate(prompt.rows):
        if row:
            yield ("row", prompt.row_dtype, row), position, position + 1
    for mark in prompt.marks:
        yield ("mark", mark.plugin, mark.value), mark.start, mark.end or math.inf
    if model.scans and TRIGGER in prompt.tokens:
        yield ("trigger",), prompt.tokens.index(TRIGGER), math.inf


def place(model, prompt):
    """Whose bytes a chunk's entry holds. A key's text names this beside the digest."""
    return model.weights, model.shard, prompt.salt
