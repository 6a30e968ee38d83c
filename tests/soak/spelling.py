"""Tells the library a model and a prompt, each time in another of the ways that mean the same."""

from array import array

import numpy

from soak.draws import PLUGINS, ROW_COUNT
from soak.meaning import TRIGGER, VALUES

DTYPE_SPELLINGS = {
    "bfloat16": ["bfloat16", "bf16", "torch.bfloat16"],
    "float16": ["float16", "half", "FP16"],
    "float8_e4m3fn": ["float8_e4m3fn", "fp8"],
    "float8_e4m3fnuz": ["float8_e4m3fnuz", "fp8_e4m3fnuz"],
}
PRODUCERS = ["mm_hash", "lora", "cache_salt", "prompt_embeds", "tags"]
CONTAINERS = {
    "list": numpy.ndarray.tolist,
    "tuple": lambda ids: tuple(ids.tolist()),
    "array": lambda ids: array("I", ids.tobytes()),
    "uint32": lambda ids: ids,
    "int64": lambda ids: ids.astype("int64"),
    "big-endian": lambda ids: ids.astype(">u4"),
    "strided": lambda ids: ids.repeat(2)[::2],
}
_CONTAINER_NAMES = [*CONTAINERS, "list", "list"]


class Marking:
    def __init__(self, library, name):
        self.name = name
        self.covers = (f"extra.{name}",)
        self._extra_key = library.ExtraKey

    def extra_keys(self, request):
        marks = request.extra.get(self.name, ())
        return [self._extra_key(VALUES[value], start, end) for value, start, end in marks]


class Scanning:
    """It reads the tokens, so a tracker must ask it again at each step."""

    name = "scanning"
    covers = ()

    def __init__(self, library, trigger):
        self._extra_key = library.ExtraKey
        self._trigger = trigger

    def extra_keys(self, request):
        found = numpy.flatnonzero(numpy.asarray(request.tokens) == self._trigger)
        return [self._extra_key(True, int(position)) for position in found[:1]]


def palette(rng):
    """256 ids. An id and the next differ in one bit, and two in a row can hide a third's bytes."""
    ids = dict.fromkeys(rng.choice([[0, 1], [2**32 - 1, 2**31 - 1], [0x0100, 0x01000100]]))
    ids |= dict.fromkeys([0x00010000, 0x00010001])
    while len(ids) < 256:
        token = rng.getrandbits(rng.choice([8, 17, 17, 32]))
        twin = token ^ 1 << rng.randrange(32)
        if token not in ids and twin not in ids:
            ids |= dict.fromkeys([token, twin])
    return numpy.array(list(ids), "uint32")


class Speller:
    def __init__(self, rng, tally):
        self._rng = rng
        self._tally = tally
        self._ids = palette(rng)
        width = rng.choice([4, 8, 20, 64, 200])
        self._rows = numpy.frombuffer(rng.randbytes(width) * (ROW_COUNT + 1), "uint8").copy()
        self._rows = self._rows.reshape(-1, width)
        for number, row in enumerate(self._rows):
            row[rng.choice([0, -1])] ^= number  # so rows differ in one byte

    def _shuffled(self, items):
        items = list(items)
        self._rng.shuffle(items)
        return items

    def _table(self, table):
        return {name: VALUES[value] for name, value in self._shuffled(sorted(table))}

    def engine(self, library, model):
        rng = self._rng
        weights = model.weights
        shard = model.shard
        config = {
            "model": weights.name,
            "revision": weights.revision or rng.choice([None, ""]),
            "kv_dtype": rng.choice(DTYPE_SPELLINGS[weights.dtype]),
            "chunk_size": weights.chunk_size,
            "separator": weights.separator and self._ids_of(weights.separator).tolist(),
            "lookahead": weights.lookahead,
            "hash": weights.hash,
            "trusted_clients": weights.hash != "sha256" or rng.random() < 0.5,
            "namespace": self._table(weights.table),
            "layout": self._table(shard.layout),
            "world_size": shard.world_size,
            "worker_id": shard.rank,
            "partial_chunks": model.keys_tail,
            "producers": self._shuffled(PRODUCERS),
            "producer": {"mm_hash": {"engine": model.media_engine}},
        }
        if shard.world_size == 1 and rng.random() < 0.3:
            config |= {"mla": True, "world_size": 4, "worker_id": rng.randrange(4)}
        plugins = [Marking(library, name) for name in PLUGINS]
        if model.scans:
            plugins.append(Scanning(library, self._ids[TRIGGER]))
        return library.KeyEngine(config, plugins=self._shuffled(plugins))

    def _ids_of(self, symbols):
        return self._ids.take(numpy.frombuffer(symbols, "uint8"))

    def tokens(self, symbols):
        container = self._rng.choice(_CONTAINER_NAMES)
        self._tally[f"tokens as {container}"] += 1
        return CONTAINERS[container](self._ids_of(symbols))

    def media(self, library, items):
        unkeyed = "old" if self._rng.random() < 0.2 else None
        return [library.Media(*item, unkeyed) for item in self._shuffled(items)]

    def request(self, library, prompt):
        coin = self._rng.random
        fields = {"cache_salt": prompt.salt or ("" if coin() < 0.3 else None)}
        if prompt.media:
            fields["mm"] = self.media(library, prompt.media)
        if prompt.lora:
            fields["lora"] = self._lora(library, prompt.lora)
        if prompt.tags or coin() < 0.05:
            fields |= self._tags(prompt.tags)
        if prompt.rows:
            numbers = numpy.frombuffer(prompt.rows, "uint8")
            rows = self._rows[numbers].view(prompt.row_dtype)
            rows = numpy.asfortranarray(rows) if coin() < 0.2 else rows
            fields["prompt_embeds"] = library.PromptEmbeds.from_array(rows, numbers == 0)
        if prompt.marks:
            fields["extra"] = extra = {}
            for plugin, *mark in self._shuffled(prompt.marks):
                extra.setdefault(plugin, []).append(mark)
        return library.Request(self.tokens(prompt.tokens), **fields)

    def _lora(self, library, lora):
        if lora.is_digest:
            return library.LoRA(self._rng.choice(["", "a", "b"]), lora.label, lora.start)
        is_bare = not lora.start and self._rng.random() < 0.5
        return lora.label if is_bare else library.LoRA(lora.label, start=lora.start)

    def _tags(self, table):
        tags = {"absent": None}
        configs = {"lmcache.ttl": self._rng.randrange(2)}
        for name, value in self._table(table).items():
            where = self._rng.random()
            if where < 0.6:
                tags[name] = value
            if where > 0.4:
                configs[f"lmcache.tag.{name}"] = value
        return {"tags": tags, "request_configs": configs}
