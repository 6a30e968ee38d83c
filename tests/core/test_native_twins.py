"""Each piece in C against its twin in Python. The sanitizer run uses this file too."""

import random
import sys
import tracemalloc
from array import array

import pytest

from keyengine import Config, Request, kernel
from keyengine._util import digests
from keyengine.producers import prompt_embeds
from keyengine.request import rows, values
from keyengine.request.arrays import ArrayData
from keyengine.request.extra_key import EncodedKey
from keyengine.request.identity import PromptEmbeds
from keyengine.schema.v2 import Hasher
from support import skip_unless

ROOT = bytes(32)
DIGESTS = bytes(range(64))
KEY = EncodedKey("mm_hash", b"n", 1000, 2000)


@pytest.fixture(autouse=True)
def native():
    skip_unless(kernel.SHA256_INDEX is not None, "this CPU has no kernel")
    return kernel.native


@pytest.fixture
def twins(monkeypatch):
    """Calls a function with the C extension and without."""

    def call(function, *arguments, **options):
        in_c = function(*arguments, **options)
        with monkeypatch.context() as patch:
            patch.setattr(digests, "PACKS_IN_C", False)
            patch.setattr(prompt_embeds, "PACKS_IN_C", False)
            patch.setattr(rows, "SHA256_INDEX", None)
            return in_c, function(*arguments, **options)

    return call


def test_extra_keys_bind_alike():
    rng = random.Random(0)
    hasher = Hasher(Config.load({"model": "m", "kv_dtype": "bfloat16"}))

    def extra_key(tokens):
        start = rng.choice([0, rng.randrange(tokens + 9), 2**32 - 1])
        end = rng.choice([None, start + 1, start + 256, 2**33])
        value = values.encode(rng.choice([None, 0, "", "a", "ab", b"\xff", rng.randbytes(90)]))
        return EncodedKey(rng.choice(["a", "ab", "é", "mm_hash"]), value, start, end)

    for _ in range(1500):
        tokens = rng.randrange(80)
        extras = [extra_key(tokens) for _ in range(rng.choice([0, 1, 2, 5, 40]))]
        arguments = (rng.randbytes(4 * tokens), rng.choice([1, 3, 16]), rng.choice([0, 1, 20]))
        expected = hasher._chunks_bound_in_python(*arguments, extras)
        assert hasher.chunks(*arguments, extras) == expected
        assert hasher.chunks(*arguments, tuple(reversed(extras))) == expected


@pytest.mark.parametrize("size", [8, 16, 32])
def test_digests_are_spelled_split_and_repeated_alike(twins, size):
    rng = random.Random(size)
    # Every count of leading zeros, down to the number 0.
    numbers = [(rng.getrandbits(8 * size) | 1 << 8 * size - 1) >> by for by in range(8 * size + 1)]
    for packed in (b"", b"".join(number.to_bytes(size) for number in numbers)):
        calls = [twins(digests.split, packed, size), twins(digests.last_words, packed, size)]
        for length in (4, size, size + 4, 3 * size, 1028):
            calls.append(twins(digests.repeat_each, packed, size, length))
        for around in (("", ""), ("ke2.", "@half"), ("é", ""), ("", "\ud800")):
            calls.append(twins(digests.spell, packed, size, *around))
            calls.append(twins(digests.spell, packed, size, *around, as_number=True))
        for in_c, in_python in calls:
            assert in_c == in_python
    assert digests.spell(packed, size, "", as_number=True) == [f"{each:x}" for each in numbers]


@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "float8_e4m3fnuz", "long" * 10])
def test_rows_are_digested_and_keyed_alike(twins, dtype):
    rng = random.Random(4)
    producer = prompt_embeds.PromptEmbedsProducer()
    for positions in (0, 1, 2, 40, 300):
        for share_of_tokens in (0, 0.1, 0.6, 1):
            mask = bytes(rng.random() < share_of_tokens for _ in range(positions))
            data = ArrayData(dtype, (positions, 77), memoryview(rng.randbytes(positions * 154)))
            in_c, in_python = twins(rows.digest_rows, data, mask)
            assert in_c == in_python
            request = Request([0] * positions, prompt_embeds=PromptEmbeds(in_c))
            keys, expected = twins(producer.encoded_keys, request)
            assert keys == expected
            assert [key.start for key in keys] == [at for at in range(positions) if not mask[at]]


GOOD_CALLS = {
    "chain": (0, ROOT, DIGESTS, 0, 8, 8, 2, ((1, b"x"),)),
    "chunks": (0, ROOT, bytes(8000), 16, 1, [KEY, KEY]),
    "digest_rows": (0, b"head", DIGESTS, b"\0\1"),
    "row_keys": (EncodedKey, "rows", (*[None] * 300, ROOT)),
    "spell": (DIGESTS, 32, "before", "after", False),
    "split": (DIGESTS, 32),
    "last_words": (DIGESTS, 32),
    "repeat_each": (DIGESTS, 32, 100),
}


@pytest.mark.parametrize("name", GOOD_CALLS)
def test_a_wrong_argument_is_an_exception(native, name):
    function, good = getattr(native, name), GOOD_CALLS[name]
    for arguments in (good[:-1], (*good, 0)):
        with pytest.raises(TypeError):
            function(*arguments)
    for at, argument in enumerate(good):
        for wrong in () if argument is False else (None, -1, 2**70, 1.0, [None], (b"short",)):
            with pytest.raises((TypeError, ValueError, OverflowError)):
                function(*good[:at], wrong, *good[at + 1 :])


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("chunks", (9, ROOT, DIGESTS, 4, 0, ())),
        ("chunks", (0, b"short", DIGESTS, 4, 0, ())),
        ("chunks", (0, ROOT, DIGESTS, 0, 0, ())),
        ("chunks", (0, ROOT, DIGESTS, 4, 0, [KEY._replace(start=-1)])),
        ("digest_rows", (0, bytes(64), DIGESTS, b"\0")),
        ("digest_rows", (0, b"", DIGESTS, bytes(3))),
        ("digest_rows", (0, b"", DIGESTS, b"")),
        ("digest_rows", (0, b"", array("B"), b"\0")),
        ("spell", (DIGESTS, 64, "", "", False)),
        ("spell", (DIGESTS, 32, "é", "", False)),
        ("last_words", (DIGESTS, 4)),
        ("split", (DIGESTS, 24)),
    ],
)
def test_sizes_that_disagree_are_refused(native, name, arguments):
    with pytest.raises(ValueError):
        getattr(native, name)(*arguments)


@pytest.mark.parametrize("name", GOOD_CALLS)
def test_a_call_leaves_nothing_behind(native, name):
    function, good = getattr(native, name), GOOD_CALLS[name]
    watched = (EncodedKey, KEY, ROOT, DIGESTS)
    references = list(map(sys.getrefcount, watched))
    tracemalloc.start()
    try:
        for _ in range(1000):
            function(*good)
        left, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert left < 1000
    assert list(map(sys.getrefcount, watched)) == references
