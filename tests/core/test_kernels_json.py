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


def test_a_fault_in_either_half_of_a_list_is_refused():
    rng = random.Random(1)
    sound = ["0", "7", "150000", " 42", "1234567", "4294967295", "\n3 "]
    odd = ["", " ", "01", "1 2", "4294967296", "1.0", "x"]
    for _ in range(20_000):
        items = rng.choices(sound, k=rng.randrange(14))
        if rng.random() < 0.5:
            items.insert(rng.randint(0, len(items)), rng.choice(odd))
        text = f"[{rng.choice([',', ', ']).join(items)}]".encode()
        assert native.pack_json(text) == packed_by_json(text), text
