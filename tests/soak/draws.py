"""One round's random models and prompts, and their near-twins.

A round draws from few labels and passages, and changes one thing at a time, near a chunk's edge. So
most chunks have been met before, or differ from one that has in a single detail.
"""

from soak.meaning import (
    SEPARATORS,
    TAG_VALUES,
    VALUES,
    Item,
    LoRA,
    Mark,
    Model,
    Prompt,
    Shard,
    Weights,
)

# Around SHA-256's padding and its block, the engines' sizes, and one past a tracker's checkpoints.
CHUNK_SIZES = [1, 2, 3, 4, 5, 7, 8, 13, 14, 15, 16, 16, 16, 17, 30, 32, 64, 256, 3000]
CHUNK_COUNTS = [3, 17, 40, 130, 400, 700, 1000]
MOST_TOKENS = 16_000
DTYPES = ["bfloat16", "float16", "float8_e4m3fn", "float8_e4m3fnuz"]
ROW_DTYPES = ["float32", "int32", "uint8"]
ROW_COUNT = 4
PLUGINS = ["steering", "steering2"]
NAMES = ["a", "b", "ab", "a.b", "é"]


class Draws:
    def __init__(self, rng):
        self.rng = rng
        self.size = rng.choice(CHUNK_SIZES)
        self.separator = rng.choice(SEPARATORS) if rng.random() < 0.12 else None
        self.lookahead = rng.choice([0, 0, 0, 0, 1, 2, self.size, self.size + 1])
        # A round of mostly trackers has short prompts, so that its steps meet at the same places.
        self.tracking = 0.7 if rng.random() < (0.6 if self.size > 256 else 0.12) else 0.1
        self._most_chunks = min(MOST_TOKENS // self.size, 12 if self.tracking > 0.5 else 1000)
        stem = rng.randbytes(rng.choices([1, 4, 16, 32, 150, 2040], [4, 4, 4, 4, 2, 0.3])[0]).hex()
        self.labels = ["a", "1", stem, "1" + stem]
        self.labels += [stem + end for end in ("0", "1", "\0", " ", "A", "a", "é", "e\u0301")]
        symbols = rng.choice([4, 16, 256, 256])
        self._alphabet = bytes(symbol % symbols for symbol in range(256))
        lengths = [self.size] * 8 + [rng.randint(1, 2 * self.size) for _ in range(4)]
        self._passages = list(map(self.text, lengths))

    def text(self, length):
        return self.rng.randbytes(length).translate(self._alphabet)

    def label(self):
        return self.rng.choice(self.labels)

    def position(self, count):
        """Mostly a token at or beside the end of a chunk, or of its lookahead."""
        random = self.rng.random
        anywhere = int(random() * (count + 2))
        if random() < 0.3:
            return anywhere
        edge = anywhere - anywhere % self.size + self.lookahead * (random() < 0.5)
        return max(edge + int(random() * 3) - 1, 0)

    def nudged(self, number, least=0):
        step = self.rng.choice([-1, 1, -1, 1, -self.size, self.size, 256, 65_536])
        return max(number + step, least)

    def length(self):
        return self.rng.randint(1, self.rng.choice([2, self.size + 1, 4 * self.size]))

    def item(self, offset):
        return Item(self.label(), offset, self.length())

    def lora(self, count):
        start = self.position(count) if self.rng.random() < 0.6 else 0
        return LoRA(self.label(), self.rng.random() < 0.5, start)

    def mark(self, count):
        rng = self.rng
        start = self.position(count)
        end = rng.choice([None, start + self.length()])
        return Mark(rng.choice(PLUGINS), rng.randrange(len(VALUES)), start, end)

    def table(self, table=frozenset(), values=VALUES):
        """`table` with one entry added, changed or removed."""
        entries = dict(sorted(table))
        name = self.rng.choice(NAMES)
        if entries.pop(name, None) is None or self.rng.random() < 0.7:
            entries[name] = self.rng.randrange(len(values))
        return frozenset(entries.items())

    def model(self):
        rng = self.rng
        hash_name = "xxh3_128" if rng.random() < 0.15 else "sha256"
        cutting = (self.size, self.separator, self.lookahead)
        weights = Weights(self.label(), None, DTYPES[0], *cutting, hash_name, self.table())
        return Model(weights, keys_tail=rng.random() < 0.5, scans=rng.random() < 0.15)

    def twin_model(self, model):
        rng = self.rng
        weights = model.weights
        changes = {
            "name": self.label(),
            "revision": rng.choice([None, self.label()]),
            "dtype": rng.choice(DTYPES),
            "chunk_size": rng.choice([self.size + 1, 2 * self.size]),
            "separator": self.separator and rng.choice([None, *SEPARATORS]),
            "lookahead": rng.choice([0, self.lookahead + 1]),
            "hash": "sha256" if weights.hash == "xxh3_128" else "xxh3_128",
            "table": self.table(weights.table),
            "shard": rng.choice([Shard(self.table()), Shard(world_size=2, rank=rng.randrange(2))]),
            "keys_tail": not model.keys_tail,
            "media_engine": rng.choice([None, "a", "1"]),
            "scans": not model.scans,
        }
        field = rng.choice([*changes, "table", "table", "shard"])
        if field in Model._fields:
            return model._replace(**{field: changes[field]})
        return model._replace(weights=weights._replace(**{field: changes[field]}))

    def prompt(self):
        rng = self.rng
        chunks = min(rng.choice(CHUNK_COUNTS), self._most_chunks)
        if self.separator or rng.random() < 0.3:
            # Equal passages in other places: one key each as segments, and never in a chain.
            count = min(chunks, 120) // 2 + 1 if self.separator else chunks
            passages = rng.choices(self._passages, k=count)
            tokens = (self.separator or b"").join(passages)
        else:
            tokens = self.text(chunks * self.size + rng.choice([0, 1, rng.randrange(self.size)]))
        count = len(tokens)
        items = rng.choice([0, 0, 1, 1, 2, 3, 6, 20])
        rows = rng.choice([0] * 9 + [5, 40])
        return Prompt(
            tokens,
            media=tuple(self.item(self.position(count)) for _ in range(items)),
            lora=self.lora(count) if rng.random() < 0.4 else None,
            salt=self.label() if rng.random() < 0.3 else None,
            tags=self.table(values=TAG_VALUES) if rng.random() < 0.25 else frozenset(),
            rows=bytes(rng.choices(range(ROW_COUNT + 1), k=rows)),
            marks=tuple(self.mark(count) for _ in range(rng.choice([0, 0, 0, 1, 3]))),
        )

    def twin(self, prompt):
        """`prompt` with one detail changed."""
        field, change = self.rng.choice(_CHANGES)
        return prompt._replace(**{field: change(self, prompt)})

    def _tokens(self, prompt):
        tokens = prompt.tokens
        at = self.position(len(tokens))
        head = tokens[:at]
        match self.rng.randrange(6):
            case 0:
                return head + tokens[at + 1 :]
            case 1:
                return head + (self.separator or self.text(1)) + tokens[at:]
            case 2:
                return head + tokens[at : at + 2][::-1] + tokens[at + 2 :]
            case 3:
                return tokens[:-1] if self.rng.random() < 0.5 else tokens + b"\0"
        # Neighbours in the palette differ in one bit.
        return head + bytes(symbol ^ 1 for symbol in tokens[at : at + 1]) + tokens[at + 1 :]

    def _media(self, prompt):
        rng = self.rng
        if not prompt.media or rng.random() < 0.1:
            return (*prompt.media, self.item(self.position(len(prompt.tokens))))
        item, *others = rng.sample(prompt.media, len(prompt.media))
        match rng.randrange(7):
            case 0:
                return tuple(others)
            case 1:
                return (item, item._replace(label=rng.choice([item.label, self.label()])), *others)
            case 2:
                return (item._replace(offset=self.nudged(item.offset)), *others)
            case 3:
                return (item._replace(length=self.nudged(item.length, 1)), *others)
            case 4 if others:
                other = others.pop()
                return (item._replace(label=other.label), other._replace(label=item.label), *others)
        return (item._replace(label=self.label()), *others)

    def _lora(self, prompt):
        lora = prompt.lora
        if lora is None:
            return self.lora(len(prompt.tokens))
        moved = lora._replace(start=self.nudged(lora.start))
        other_kind = lora._replace(is_digest=not lora.is_digest)
        return self.rng.choice([None, moved, moved, other_kind, lora._replace(label=self.label())])

    def _salt(self, prompt):
        return None if prompt.salt and self.rng.random() < 0.5 else self.label()

    def _tags(self, prompt):
        if prompt.tags and self.rng.random() < 0.3:
            return frozenset()
        return self.table(prompt.tags, TAG_VALUES)

    def _rows(self, prompt):
        at = self.rng.randrange(len(prompt.rows) + 2)
        rows = bytearray(prompt.rows.ljust(at + 1, b"\0"))
        rows[at] = self.rng.randrange(ROW_COUNT + 1)
        return bytes(rows)

    def _row_dtype(self, prompt):
        return self.rng.choice(ROW_DTYPES)

    def _marks(self, prompt):
        rng = self.rng
        if not prompt.marks:
            return (self.mark(len(prompt.tokens)),)
        *others, mark = prompt.marks
        step = rng.choice([1, self.size])
        twins = [
            mark._replace(plugin=rng.choice(PLUGINS)),
            mark._replace(value=rng.randrange(len(VALUES))),
            mark._replace(value=(mark.value + 1) % len(VALUES)),
            mark._replace(start=mark.start + step, end=mark.end and mark.end + step),
            mark._replace(end=rng.choice([None, (mark.end or mark.start) + 1])),
        ]
        return (*rng.choice([(), (mark, mark), *([twin] for twin in twins)]), *others)


_CHANGES = [
    *[("tokens", Draws._tokens)] * 4,
    *[("media", Draws._media)] * 4,
    *[("lora", Draws._lora)] * 2,
    *[("marks", Draws._marks)] * 2,
    ("salt", Draws._salt),
    ("tags", Draws._tags),
    ("rows", Draws._rows),
    ("row_dtype", Draws._row_dtype),
]
