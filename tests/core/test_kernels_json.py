"""The C reader of a log's token lists takes a quicker way where eight bytes remain."""

import itertools
import json
import random
import struct

import pytest

native = pytest.importorskip("keyengine._native")


def packed_by_json(text):
    try:
        numbers = json.loads(text)
        return struct.pack(f"<{len(numbers)}I", *numbers)
    except (ValueError, struct.error):
        return None


@pytest.mark.parametrize("comma", [",", ", ", " ,", ",  ", ",\n"])
def test_numbers_of_every_length_are_read(comma):
    rng = random.Random(0)
    numbers = [rng.randrange(min(10 ** rng.randint(1, 10), 2**32)) for _ in range(2000)]
    numbers += [10**digits + step for digits in range(10) for step in (-1, 0)]
    text = f"[{comma.join(map(str, numbers))}]".encode()
    assert native.pack_json(text) == struct.pack(f"<{len(numbers)}I", *numbers)


def test_any_byte_at_any_place_is_read_as_json_reads_it():
    sound = b"[1234567, 0,90817,10, 3, 4, 5, 6]"
    for place, byte in itertools.product(range(1, len(sound) - 1), range(256)):
        text = sound[:place] + bytes([byte]) + sound[place + 1 :]
        expected = None if b"-" in text else packed_by_json(text)  # "-0" is left to Python
        assert native.pack_json(text) == expected, text
