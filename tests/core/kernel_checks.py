"""What every SHA-256 kernel must do, on this CPU or an emulated one. hashlib is the judge."""

import hashlib
import random

PARENT = bytes(range(32))


def with_hashlib(data, start, stride, size, count, extras):
    digests, parent, by_window = [], PARENT, dict(extras)
    for window in range(count):
        leaf = hashlib.sha256(data[start + window * stride :][:size]).digest()
        parent = hashlib.sha256(parent + leaf + by_window.get(window, b"")).digest()
        digests.append(parent)
    return b"".join(digests)


def every_window_size_and_lane_count(native, index):
    rng = random.Random(0)
    for size in (*range(4, 264, 4), 1024):
        for count in (*range(1, 20), 26, 32, 33):
            start, stride = rng.randrange(3), rng.choice([4, size, size + 8])
            # No slack after the last window, so that the sanitizer sees a read past it.
            data = rng.randbytes(start + (count - 1) * stride + size)
            arguments = (data, start, stride, size, count, ())
            found = native.chain(index, PARENT, *arguments)
            assert found == with_hashlib(*arguments), (size, count)


def extras_of_every_length(native, index):
    rng = random.Random(1)
    extras = tuple((2 * length, rng.randbytes(length)) for length in range(200))
    arguments = (rng.randbytes(400 * 64), 0, 64, 64, 400, extras)
    assert native.chain(index, PARENT, *arguments) == with_hashlib(*arguments)


def extras_among_links_that_hide_under_leaves(native, index):
    rng = random.Random(2)
    for size in (64, 132, 1024):
        for extra_count in (1, 2, 3, 5, 10, 20, 50):
            windows = sorted(rng.sample(range(50), extra_count))
            extras = tuple((window, rng.randbytes(rng.randrange(90))) for window in windows)
            arguments = (rng.randbytes(50 * size), 0, size, size, 50, extras)
            assert native.chain(index, PARENT, *arguments) == with_hashlib(*arguments), windows


def rows_of_every_width_under_every_head(native, index):
    rng = random.Random(3)
    shapes = [(head, width) for head in (0, 1, 47, 63) for width in range(1, 216)]
    for head_size, width in [*shapes, *((head, 192) for head in range(64))]:
        head, count = rng.randbytes(head_size), rng.choice([1, 2, 3, 4, 10, 16, 17, 27])
        rows = [rng.randbytes(width) for _ in range(count)]
        expected = tuple(hashlib.sha256(head + row).digest() for row in rows)
        found = native.digest_rows(index, head, b"".join(rows), bytes(count))
        assert found == expected, (head_size, width, count)


CHECKS = [
    every_window_size_and_lane_count,
    extras_of_every_length,
    extras_among_links_that_hide_under_leaves,
    rows_of_every_width_under_every_head,
]
