"""Finds and reads the entries of Redis or Valkey. A batch of names is one round trip."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple, TypeAlias

import msgspec
import xxhash

from keyengine._util.batches import batched
from keyengine.stores.reader import Entry, StoreReader
from keyengine.stores.redis_link import RedisLink, raw
from keyengine.stores.redis_names import usual_form, values_of, without_part

BATCH = 1000
# Redis keeps no time of writing, so an entry's last bytes stand for its version.
TAIL_BYTES = 64
Values: TypeAlias = tuple[bytes, ...]  # the keys of one entry

# redis-py spends several times longer on a command or a reply than the server does. So a single
# node, where one script may touch any keys, gets a whole batch as one command, and packs its reply.
# An entry is KEYS[first] to KEYS[last]. A value that is missing or no string has the length 0.
MEASURING = f"""
local call = redis.call
local function length_of(key)
    local length = redis.pcall('STRLEN', key)
    if type(length) == 'number' then return length end
    if string.find(length.err, 'WRONGTYPE') then return 0 end
    return call('STRLEN', key)
end
local function size_of(first, last)
    local size = length_of(KEYS[last])
    if size == 0 or first == last then return size end
    local header = length_of(KEYS[first])
    return header == 0 and -size or header + size
end
local function tail_of(first, last)
    local tail = call('GETRANGE', KEYS[last], '-{TAIL_BYTES}', '-1')
    if first == last or #tail == {TAIL_BYTES} then return tail end
    return string.sub(call('GET', KEYS[first]) .. tail, -{TAIL_BYTES})
end
"""
# ARGV[1] has a digit for each entry: how many of KEYS are its values. ARGV[2] asks for tails.
_MEASURE_SCRIPT = f"""{MEASURING}
local sizes, tails, last = {{}}, {{}}, 0
for entry = 1, #ARGV[1] do
    local first = last + 1
    last = last + string.byte(ARGV[1], entry) - 48
    sizes[entry] = size_of(first, last)
    if ARGV[2] == '1' and sizes[entry] > 0 then tails[#tails + 1] = tail_of(first, last) end
end
return {{cmsgpack.pack(sizes), table.concat(tails)}}
"""


class Measures(NamedTuple):
    sizes: list[int]  # 0 for no entry; negated for the KV of a pair whose header is gone
    tails: bytes  # of the whole entries, joined

    @classmethod
    def unpacked(cls, sizes: bytes, tails: bytes) -> "Measures":
        return cls(msgspec.msgpack.decode(sizes), tails)

    def versions(self) -> Iterator[str | None]:
        end = 0
        for size in self.sizes:
            if size <= 0:
                yield None
                continue
            start = end
            end += TAIL_BYTES if size > TAIL_BYTES else size
            yield version_of(size, self.tails[start:end])


def version_of(size: int, tail: bytes) -> str:
    return f"{size}:{xxhash.xxh3_64_hexdigest(tail)}"


class RedisReader(StoreReader):
    def __init__(self, url: str, *, timeout: float = 30.0) -> None:
        self._link = RedisLink(url, timeout)
        self._client = self._link.client
        self._failing = self._link.failing
        self.url = self._link.address.shown
        prefix = self._link.address.key_prefix
        self._key_prefix = raw(f"{prefix}@") if prefix else b""

    def _values(self, name: str, form: str) -> Values:
        return values_of(self._key_prefix + name.encode("utf-8", "surrogateescape"), form)

    def _measure(self, entries: list[Values], *, with_tails: bool) -> Measures:
        measure = self._measure_by_commands if self._link.is_cluster else self._measure_in_server
        parts = [measure(batch, with_tails) for batch in batched(entries, BATCH)]
        sizes = list(chain.from_iterable(part.sizes for part in parts))
        return Measures(sizes, b"".join(part.tails for part in parts))

    def _measure_in_server(self, entries: list[Values], with_tails: bool) -> Measures:
        keys = list(chain.from_iterable(entries))
        shapes = "".join(map(str, map(len, entries)))
        reply = self._client.eval(_MEASURE_SCRIPT, len(keys), *keys, shapes, int(with_tails))
        return Measures.unpacked(*reply)

    def _measure_by_commands(self, entries: list[Values], with_tails: bool) -> Measures:
        replies = self._link.run(("STRLEN", key) for key in chain.from_iterable(entries))
        lengths = [[length or 0 for length in islice(replies, len(keys))] for keys in entries]
        sizes = [sum(parts) if all(parts) else -parts[-1] for parts in lengths]
        if not with_tails:
            return Measures(sizes, b"")
        ends = {
            index: keys[-1:] if lengths[index][-1] >= TAIL_BYTES else keys
            for index, keys in enumerate(entries)
            if sizes[index] > 0
        }
        replies = self._link.run(
            ("GETRANGE", key, -TAIL_BYTES, -1) for key in chain.from_iterable(ends.values())
        )
        tails = []
        for index, keys in ends.items():
            tail = b"".join(part or b"" for part in islice(replies, len(keys)))[-TAIL_BYTES:]
            if len(tail) == min(sizes[index], TAIL_BYTES):
                tails.append(tail)
            else:
                sizes[index] = 0  # evicted between the two round trips
        return Measures(sizes, b"".join(tails))

    def _in_any_form(
        self, names: Sequence[str], ask: Callable[[Sequence[str], Sequence[str]], list[Any]]
    ) -> list[Any]:
        forms = list(map(usual_form, names))
        found = ask(names, forms)
        # As one value, a name that ends like half of a pair would find another entry's half.
        again = [
            index
            for index, name in enumerate(names)
            if forms[index] and not found[index] and without_part(name) == name
        ]
        for index, answer in zip(
            again, ask([names[i] for i in again], [""] * len(again)), strict=True
        ):
            found[index] = answer
        return found

    def contains(self, names: Sequence[str]) -> list[bool]:
        with self._failing("read"):
            return self._in_any_form(names, self._contains)

    def _contains(self, names: Sequence[str], forms: Sequence[str]) -> list[bool]:
        measures = self._measure(list(map(self._values, names, forms)), with_tails=False)
        return [size > 0 for size in measures.sizes]

    def find(self, names: Sequence[str], forms: Sequence[str] | None = None) -> list[Entry | None]:
        with self._failing("read"):
            return (
                self._in_any_form(names, self._find) if forms is None else self._find(names, forms)
            )

    def _find(self, names: Sequence[str], forms: Sequence[str]) -> list[Entry | None]:
        measures = self._measure(list(map(self._values, names, forms)), with_tails=True)
        measured = zip(names, forms, measures.sizes, measures.versions(), strict=True)
        return [
            None if version is None else Entry(name, form, size, None, version)
            for name, form, size, version in measured
        ]

    def read(self, entry: Entry) -> bytes | None:
        with self._failing("read"):
            keys = self._values(entry.name, entry.form)
            parts = list(self._link.run(("GET", key) for key in keys))
        return None if None in parts else b"".join(parts)

    def close(self) -> None:
        self._client.close()
