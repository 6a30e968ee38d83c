"""Copies entries inside Redis: by a script on a single node, and through us in a cluster."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

from keyengine.stores.base import CopyOutcome
from keyengine.stores.redis_link import RedisLink
from keyengine.stores.redis_reader import MEASURING, TAIL_BYTES, Measures, Values, version_of

# ARGV[1] has two digits for each entry: how many of KEYS are its old values, and its new ones.
# The reply measures what was copied. The size of a source that is gone is 0, and -1 says that the
# new name is taken.
_COPY_SCRIPT = f"""{MEASURING}
local function copy(old, olds, new, news)
    if olds == news then
        for i = 0, olds - 1 do call('COPY', KEYS[old + i], KEYS[new + i], 'REPLACE') end
    else
        call('SET', KEYS[new], call('GET', KEYS[old]) .. call('GET', KEYS[old + 1]))
        local left = call('PTTL', KEYS[old + 1])
        if left > 0 then call('PEXPIRE', KEYS[new], left) end
    end
end
local sizes, tails, old = {{}}, {{}}, 1
for entry = 1, #ARGV[1] / 2 do
    local olds = string.byte(ARGV[1], 2 * entry - 1) - 48
    local news = string.byte(ARGV[1], 2 * entry) - 48
    local new = old + olds
    sizes[entry] = math.max(size_of(old, new - 1), 0)
    if sizes[entry] > 0 and size_of(new, new + news - 1) > 0 then sizes[entry] = -1 end
    if sizes[entry] > 0 then
        copy(old, olds, new, news)
        tails[#tails + 1] = tail_of(old, new - 1)
    end
    old = new + news
end
return {{cmsgpack.pack(sizes), table.concat(tails)}}
"""


class Job(NamedTuple):
    old: Values
    new: Values
    version: str | None  # None accepts any


def copy_in_server(link: RedisLink, jobs: list[Job]) -> list[CopyOutcome]:
    keys = list(chain.from_iterable([job.old + job.new for job in jobs]))
    shapes = "".join([f"{len(job.old)}{len(job.new)}" for job in jobs])
    copied = Measures.unpacked(*link.client.eval(_COPY_SCRIPT, len(keys), *keys, shapes))
    outcomes: list[CopyOutcome] = []
    rewritten: list[bytes] = []
    for job, size, version in zip(jobs, copied.sizes, copied.versions(), strict=True):
        if version is None:
            outcomes.append("exists" if size else "gone")
        elif job.version in (version, None):
            outcomes.append("copied")
        else:
            outcomes.append("gone")
            rewritten += job.new
    if rewritten:  # a script cannot compute a version, so these are taken back
        link.client.unlink(*rewritten)
    return outcomes


class _Source(NamedTuple):
    parts: list[bytes]
    milliseconds_left: int
    new_key_exists: bool

    def is_of(self, version: str | None) -> bool:
        if not all(self.parts):
            return False
        tail = b"".join([part[-TAIL_BYTES:] for part in self.parts])[-TAIL_BYTES:]
        return version in (None, version_of(sum(map(len, self.parts)), tail))


def relay(link: RedisLink, jobs: list[Job]) -> list[CopyOutcome]:
    """In a cluster the two names lie in different slots, which no server command can span."""
    fetched = list(zip(jobs, _fetch(link, jobs), strict=True))
    lengths = link.run(
        ("STRLEN", key) for job, source in fetched if source.new_key_exists for key in job.new
    )
    outcomes: list[CopyOutcome] = []
    bodies = []
    headers = []
    for job, source in fetched:
        is_taken = source.new_key_exists and all(list(islice(lengths, len(job.new))))
        outcome: CopyOutcome = "exists" if is_taken else "copied"
        outcomes.append(outcome if source.is_of(job.version) else "gone")
        if outcomes[-1] != "copied":
            continue
        expiry = ("PX", source.milliseconds_left) if source.milliseconds_left > 0 else ()
        condition = () if source.new_key_exists else ("NX",)
        if len(job.new) == 1:
            bodies.append(("SET", job.new[0], b"".join(source.parts), *condition, *expiry))
        else:
            bodies.append(("SET", job.new[1], source.parts[1], *expiry))
            headers.append(("SET", job.new[0], source.parts[0], *expiry))
    link.run(bodies)
    link.run(headers)  # last, because LMCache takes a header to mean that the entry is there
    return outcomes


def _fetch(link: RedisLink, jobs: list[Job]) -> Iterator[_Source]:
    replies = link.run(
        command
        for job in jobs
        for command in (
            ("PTTL", job.old[-1]),
            *(("GET", key) for key in job.old),
            ("EXISTS", job.new[-1]),
        )
    )
    for job in jobs:
        left, *parts, exists = islice(replies, len(job.old) + 2)
        yield _Source(parts, left, bool(exists))
