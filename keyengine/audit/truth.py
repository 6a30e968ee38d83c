"""What each chunk's KV really depends on, worked out from the request and not from any key.

So a key that leaves something out is caught under every schema, schema 2 with a bad plugin too.
"""

from bisect import bisect_right
from functools import lru_cache
from typing import get_args

from xxhash import xxh3_64_digest

from keyengine.audit.cache import LONGEST_RUN, Hit, Run, Writer
from keyengine.logs.facts import DIGEST_BYTES, Part, PluginUse
from keyengine.logs.footprint import ID_BYTES, Footprint

# An identity has a digest for each of these. The first that differs names a wrong hit's cause.
_PARTS: tuple[str, ...] = get_args(Part)
_OFFSETS = {part: index * DIGEST_BYTES for index, part in enumerate(_PARTS)}
_NOT_MEDIA = frozenset(_PARTS) - {"media_ids", "media_spans"}
_NO_IDENTITY = bytes(len(_PARTS) * DIGEST_BYTES)


class Truth:
    """One request, as the reader or the writer of its chunks."""

    __slots__ = ("_identities", "_starts", "footprint", "writer")

    def __init__(self, footprint: Footprint, writer: Writer) -> None:
        self.footprint = footprint
        self.writer = writer
        # Each identity holds from the chunk at its start until the next one's.
        self._starts = [0]
        self._identities = [_NO_IDENTITY]
        settings = footprint.settings
        for fact in footprint.facts:
            if fact.start >= footprint.token_count + settings.lookahead:
                break
            chunk = max(fact.start - settings.lookahead, 0) // settings.chunk_size
            identity = _with_fact(self._identities[-1], fact.part, fact.digest)
            if chunk == self._starts[-1]:
                self._identities[-1] = identity
            else:
                self._starts.append(chunk)
                self._identities.append(identity)

    def chunk_of(self, position: int) -> int:
        return position // self.footprint.settings.chunk_size

    def runs(self, ids: bytes, start: int, taint: str | None) -> list[Run]:
        """What it stores of the chain `ids`, from chunk `start` on."""
        own = self.footprint
        count = len(ids) // ID_BYTES
        runs = []
        while start < count:
            following = bisect_right(self._starts, start)
            end = start + LONGEST_RUN if start + LONGEST_RUN < count else count
            if following < len(self._starts):
                end = min(end, self._starts[following])
            cut = slice(start * ID_BYTES, end * ID_BYTES)
            run = Run(
                ids[cut],
                self.writer,
                self._identities[following - 1],
                own.tokens[cut],
                taint,
                own.ahead[cut],
                own.overlap,
                own.plugins,
            )
            runs.append(run)
            start = end
        return runs

    def differences(self, hit: Hit, schema: int) -> list[str | None]:
        """For each chunk of `hit`, why it was not made for this request; None where it was."""
        own = self.footprint
        run = hit.run
        cut = slice(hit.start * ID_BYTES, hit.end * ID_BYTES)
        step = bisect_right(self._starts, hit.start)
        if step == bisect_right(self._starts, hit.end - 1) and run.plugins == own.plugins:
            # One identity meets another all along the hit, so one answer may do for every chunk.
            part = _first_difference(run.identity, self._identities[step - 1])
            if part in _NOT_MEDIA or (
                part is None
                and run.tokens.startswith(own.tokens[cut])
                and run.ahead.startswith(own.ahead[cut])
            ):
                return [part] * (hit.end - hit.start)
        dropped_at = _dropped_at(run.plugins, own.plugins) if run.plugins != own.plugins else None
        return [self._cause(hit, chunk, schema, dropped_at) for chunk in range(hit.start, hit.end)]

    def _cause(self, hit: Hit, chunk: int, schema: int, dropped_at: int | None) -> str | None:
        own = self.footprint
        run = hit.run
        stored = slice((chunk - hit.start) * ID_BYTES, (chunk - hit.start + 1) * ID_BYTES)
        cut = slice(chunk * ID_BYTES, (chunk + 1) * ID_BYTES)
        identity = self._identities[bisect_right(self._starts, chunk) - 1]
        part = _first_difference(run.identity, identity)
        if part is None and dropped_at is not None and self.chunk_of(dropped_at) <= chunk:
            part = "plugin"
        if part is None and run.tokens[stored] != own.tokens[cut]:
            part = "tokens"
        if part is None:
            return None if run.ahead[stored] == own.ahead[cut] else "lookahead"
        if part in _NOT_MEDIA:
            return part
        overlaps = (position for position in (run.overlap, own.overlap) if position is not None)
        if schema < 2 and any(self.chunk_of(position) <= chunk for position in overlaps):
            return "overlapping_media"
        return "media_16_bit" if part == "media_ids" and schema == 0 else "media"


@lru_cache(maxsize=4096)
def _with_fact(identity: bytes, part: str, digest: bytes) -> bytes:
    start = _OFFSETS[part]
    end = start + DIGEST_BYTES
    return identity[:start] + xxh3_64_digest(identity[start:end] + digest) + identity[end:]


@lru_cache(maxsize=4096)
def _first_difference(stored: bytes, wanted: bytes) -> str | None:
    for part, at in _OFFSETS.items():
        if stored[at : at + DIGEST_BYTES] != wanted[at : at + DIGEST_BYTES]:
            return part
    return None


def _dropped_at(stored: tuple[PluginUse, ...], wanted: tuple[PluginUse, ...]) -> int | None:
    """The first token of a plugin that made the same extra keys of different fields.

    Only a plugin knows from where its field counts, so keys that do differ are taken at their word.
    """
    others = {use.name: use for use in stored}
    starts = []
    for use in wanted:
        other = others.pop(use.name, None)
        if other is None:
            is_dropped = not use.made
        else:
            is_dropped = other.made == use.made and other.given != use.given
        if is_dropped:
            starts.append(use.start)
    starts += [use.start for use in others.values() if not use.made]
    return min(starts, default=None)
