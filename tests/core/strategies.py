"""Small configs and requests, dense in the cases where boundaries meet."""

import numpy
from hypothesis import strategies as st

from keyengine import ExtraKey, KeyEngine, LoRA, Media, PromptEmbeds, Request
from support import BASE

token_lists = st.lists(st.sampled_from([0, 1, 2, 9, 9, 256, 2**31, 2**32 - 1]), max_size=40)
names = st.text("ab/é", min_size=1, max_size=3)
media_items = st.fixed_dictionaries(
    {"identifier": names, "offset": st.integers(0, 42), "length": st.integers(1, 12)}
)
configs = st.fixed_dictionaries(
    {name: st.just(value) for name, value in (BASE | {"trusted_clients": True}).items()}
    | {"chunk_size": st.integers(1, 9)},
    optional={
        "partial_chunks": st.booleans(),
        "lookahead": st.integers(0, 5),
        "separator": st.sampled_from([[9], [9, 9], [1, 2]]),
        "hash": st.sampled_from(["sha256", "xxh3_128"]),
        "revision": names,
        "namespace": st.dictionaries(names, st.integers(0, 3) | names, max_size=2),
        "layout": st.dictionaries(names, names, max_size=1),
    },
)
rows = st.none() | st.sampled_from([("uint8", 2, b"ab"), ("uint8", 2, b"ba")])
records = st.fixed_dictionaries(
    {"tokens": token_lists},
    optional={
        "mm": st.lists(media_items, max_size=4),
        "lora": st.fixed_dictionaries(
            {"name": names}, optional={"digest": names, "start": st.integers(0, 42)}
        ),
        "cache_salt": st.just("") | names,
        "tags": st.dictionaries(names, names | st.integers(0, 1), max_size=2),
        "embed_rows": st.lists(rows, max_size=20),
    },
)


def to_request(record):
    embeds = None
    if any(given := record.get("embed_rows", ())):
        dtype, width, data = next(filter(None, given))
        joined = b"".join(row[2] if row else bytes(len(data)) for row in given)
        array = numpy.frombuffer(joined, dtype).reshape(-1, width)
        embeds = PromptEmbeds.from_array(array, [row is None for row in given])
    return Request(
        record["tokens"],
        mm=[Media(**item) for item in record.get("mm", ())],
        lora=LoRA(**record["lora"]) if "lora" in record else None,
        cache_salt=record.get("cache_salt"),
        tags=record.get("tags"),
        prompt_embeds=embeds,
    )


class Fixed:
    """A plugin that says the same of every request."""

    name, covers = "steering", ()

    def __init__(self, keys):
        self.keys = [ExtraKey(*key[1:]) for key in keys]

    def extra_keys(self, request):
        return self.keys


def as_rows(keys):
    return [(*span, str(key)) for span, key in zip(keys.spans, keys, strict=True)]


def fast_rows(config, record):
    engine = KeyEngine(config, plugins=[Fixed(record.get("plugin_keys", ()))])
    return as_rows(engine.keys(to_request(record)))
