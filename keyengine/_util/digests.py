"""What is made of digests that lie back to back, each of `size` bytes."""

from keyengine.kernel import PACKS_IN_C, native


def split(digests: bytes, size: int) -> list[bytes]:
    if PACKS_IN_C:
        return native.split(digests, size)
    return [digests[at : at + size] for at in range(0, len(digests), size)]


def last_words(digests: bytes, size: int) -> list[int]:
    """The last 8 bytes of each, unsigned and big-endian."""
    if PACKS_IN_C:
        return native.last_words(digests, size)
    return [int.from_bytes(digest[-8:]) for digest in split(digests, size)]


def spell(
    digests: bytes, size: int, before: str, after: str = "", *, as_number: bool = False
) -> list[str]:
    """Each in hex between two texts. A number has no leading zeros."""
    if PACKS_IN_C and before.isascii() and after.isascii():
        return native.spell(digests, size, before, after, as_number)
    hexes = digests.hex(" ", size).split()
    if as_number:
        hexes = [digits.lstrip("0") or "0" for digits in hexes]
    return [f"{before}{digits}{after}" for digits in hexes]


def repeat_each(digests: bytes, size: int, length: int) -> bytes:
    """Each repeated until it fills `length` bytes."""
    if PACKS_IN_C:
        return native.repeat_each(digests, size, length)
    times = -(-length // size)
    return b"".join([(digest * times)[:length] for digest in split(digests, size)])
