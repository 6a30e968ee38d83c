import struct

from hypothesis import assume, given
from hypothesis import strategies as st

from core.strategies import (
    as_rows,
    configs,
    fast_rows,
    media_items,
    records,
    to_request,
    token_lists,
)
from keyengine import CacheEngineKey, KeyEngine, Media
from keyengine.request import values
from keyengine.schema import reference

any_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63 - 1)
    | st.floats(allow_nan=False)
    | st.text(max_size=4)
    | st.binary(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=8,
)


@given(configs, records)
def test_fast_path_equals_the_reference(config, record):
    assert fast_rows(config, record) == reference.keys(config, record)


@given(configs, records)
def test_text_parses_back(config, record):
    keys = KeyEngine(config).keys(to_request(record))
    assert keys.texts() == [str(key) for key in keys]
    assert [CacheEngineKey.parse(text) for text in keys.texts()] == keys
    assert keys.digests == b"".join(keys[index].digest for index in range(len(keys)))


@given(configs, records, st.randoms(use_true_random=False))
def test_no_order_changes_a_key(config, record, random):
    def shuffled(items):
        return random.sample(list(items), len(items))

    producers = shuffled(KeyEngine(config).config.producers)
    table = dict(shuffled(config.get("namespace", {}).items()))
    other = {
        "mm": shuffled(record.get("mm", [])),
        "tags": dict(shuffled(record.get("tags", {}).items())),
    }
    reordered = fast_rows(config | {"producers": producers, "namespace": table}, record | other)
    assert reordered == fast_rows(config, record)


@given(configs, records, st.integers(0, 40))
def test_a_prefix_of_a_prompt_has_a_prefix_of_its_keys(config, record, cut):
    whole = fast_rows(config, record)
    prefix = fast_rows(config, record | {"tokens": record["tokens"][:cut]})
    if config.get("partial_chunks") or "separator" in config:
        prefix = prefix[:-1]  # a tail is another chunk than the one it grows into
    assert prefix == whole[: len(prefix)]


steps = st.tuples(token_lists.map(lambda t: t[:7]), st.lists(media_items, max_size=1)) | st.floats(
    0, 1
)


@given(configs, records, st.lists(steps, max_size=8))
def test_a_tracker_equals_a_fresh_computation(config, record, changes):
    engine = KeyEngine(config | {"phase": "legacy", "legacy": {"vllm": False}})
    tracker, handed_out = engine.track(to_request(record)), []
    for change in changes:
        tokens, media = record["tokens"], record.get("mm", [])
        if isinstance(change, tuple):
            tracker.extend(change[0], mm=[Media(**item) for item in change[1]])
            record = record | {"tokens": tokens + change[0], "mm": media + change[1]}
        else:
            cut = int(change * len(tokens))
            tracker.truncate(cut)
            record = record | {
                "tokens": tokens[:cut],
                "mm": [item for item in media if item["offset"] < cut],
                "embed_rows": record.get("embed_rows", [])[:cut],
            }
        handed_out.append((tracker.keys, reference.keys(config, record)))
        fresh = engine.plan(to_request(record))
        assert list(map(list, tracker.plan.reads)) == list(map(list, fresh.reads))
    for keys, expected in handed_out:
        assert as_rows(keys) == expected


@given(configs, records, records)
def test_equal_chained_keys_mean_equal_identity(config, left, other):
    assume("separator" not in config)
    right = left | {name: other[name] for name in list(other)[-1:]}

    def identity(record, end):
        extras = [key for key in reference.built_in_extra_keys(record) if key[2] < end]
        return record["tokens"][:end], sorted(map(reference.encode, extras))

    for (_, end, ours), (_, other_end, theirs) in zip(
        fast_rows(config, left), fast_rows(config, right), strict=False
    ):
        reach = config.get("lookahead", 0)
        is_same = identity(left, end + reach) == identity(right, other_end + reach)
        assert (ours[-32:] == theirs[-32:]) == is_same


def decode(data):
    """One value and the bytes after it. That this exists is what makes the encoding injective."""
    tag, data = data[:1], data[1:]
    if tag in b"ntf":
        return {b"n": None, b"t": True, b"f": False}[tag], data
    if tag in b"id":
        return struct.unpack("<q" if tag == b"i" else "<d", data[:8])[0], data[8:]
    count, data = int.from_bytes(data[:4], "little"), data[4:]
    if tag in b"sb":
        return (data[:count].decode() if tag == b"s" else data[:count]), data[count:]
    items = []
    for _ in range(count * (2 if tag == b"m" else 1)):
        item, data = decode(data)
        items.append(item)
    return (dict(zip(items[::2], items[1::2], strict=True)) if tag == b"m" else items), data


def exactly(value):
    """Python has 1 == 1.0 == True and 0.0 == -0.0, which the encoding must keep apart."""
    if isinstance(value, dict):
        return {name: exactly(item) for name, item in value.items()}
    return list(map(exactly, value)) if isinstance(value, list) else repr(value)


@given(any_values, st.binary(max_size=4))
def test_the_encoding_is_injective_and_self_delimiting(value, following):
    encoded = values.encode(value)
    decoded, rest = decode(encoded + following)
    assert (exactly(decoded), rest) == (exactly(value), following)
    assert encoded == reference.encode(value)
