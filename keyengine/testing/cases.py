"""Pairs of requests that other caches have confused, or have failed to share."""

from collections.abc import Iterator
from hashlib import sha256
from typing import Any, NamedTuple

from keyengine.request import Request
from keyengine.request.identity import LoRA, Media, PromptEmbeds

CHUNKS = 6
# What an engine may be unable to express. A name also stands for those that extend it.
FIELDS = (
    "tokens",
    "mm.identifier",
    "mm.offset",
    "mm.length",
    "mm.order",
    "mm.overlap",
    "mm.truncated",
    "mm.counter_id",
    "mm.uuid",
    "lora.name",
    "lora.digest",
    "lora.start",
    "cache_salt",
    "tags",
    "prompt_embeds.rows",
    "prompt_embeds.mask",
)


class Pair(NamedTuple):
    """Two requests that differ in `field`, and whose KV is the same before token `parts_at`.

    With `parts_at` None all their KV is the same, so all their keys must match.
    """

    field: str
    a: Request
    b: Request
    parts_at: int | None = 0
    story: str = "the two requests"


def embedding_rows(request: Request) -> tuple[list[list[float]], list[bool]]:
    """Rows to build an engine's embedding prompt from, and which positions are tokens instead."""
    digests = request.prompt_embeds.rows if request.prompt_embeds else ()
    rows = [list(map(float, digest or bytes(32))) for digest in digests]
    return rows, [digest is None for digest in digests]


class Cases:
    def __init__(self, chunk_size: int, placeholder: int) -> None:
        self._size = chunk_size
        self._placeholder = placeholder

    def prompt(self, *media: Media, chunks: int = CHUNKS, **identity: Any) -> Request:
        text = (100 + position % 800 for position in range(chunks * self._size))
        tokens = [token + (token == self._placeholder) for token in text]
        for item in media:
            for position in range(item.offset, min(item.end, len(tokens))):
                tokens[position] = self._placeholder
        return Request(tokens, mm=media, **identity)

    def _image(self, name: str, chunk: int, chunks: int = 1) -> Media:
        """It starts in the middle of `chunk`, so that it crosses a boundary."""
        return Media(name, chunk * self._size + self._size // 2, chunks * self._size)

    def pairs(self) -> Iterator[Pair]:
        plain = self.prompt()
        size = self._size
        changed = plain.tokens.tolist()
        changed[3 * size - 1] = 99
        yield Pair("tokens", plain, plain.replace(tokens=changed), 3 * size - 1, "two texts")
        yield Pair("tokens", plain, self.prompt(chunks=3), None, "a text and its prefix")
        yield from self._media_pairs()
        yield from self._lora_pairs()
        salted = self.prompt(cache_salt="a")
        tagged = self.prompt(tags={"team": "a", "app": "x"})
        for salt, story in (("b", "two salts"), (None, "a salt and none"), ("/", "the salt '/'")):
            yield Pair("cache_salt", salted, self.prompt(cache_salt=salt), 0, story)
        yield Pair(
            "cache_salt", plain, self.prompt(cache_salt=""), None, "no salt and an empty one"
        )
        yield Pair("tags", tagged, self.prompt(tags={"team": "b", "app": "x"}), 0, "two tags")
        yield Pair("tags", tagged, plain, 0, "tags and none")
        yield from self._embedding_pairs()

    def _media_pairs(self) -> Iterator[Pair]:
        prompt = self.prompt
        image = self._image
        # Equal in their low 16 bits, and in all but one character.
        one, other = (f"{prefix}{'0' * 59}1234" for prefix in "01")
        a = image(one, 1)
        b = image(other, 1)
        late = image(other, 3)
        yield Pair("mm.identifier", prompt(a), prompt(b), a.offset, "two images of one shape")
        yield Pair(
            "mm.identifier",
            prompt(a, late),
            prompt(a, image(one, 3)),
            late.offset,
            "two second images",
        )
        yield Pair(
            "mm.identifier", prompt(a, late), prompt(b, image(one, 3)), a.offset, "swapped images"
        )
        unique = image("chatcmpl-a2a48871c4aad192-image-0", 1)
        yield Pair(
            "mm.identifier", prompt(a), prompt(unique), a.offset, "an id unique to a request"
        )
        yield Pair(
            "mm.identifier",
            prompt(a, late),
            prompt(a, chunks=3),
            None,
            "a prompt continued with an image",
        )
        yield Pair(
            "mm.length", prompt(a), prompt(image(one, 1, 3)), a.offset, "one id on two lengths"
        )
        moved = Media(one, a.offset + 1, a.length)
        yield Pair("mm.offset", prompt(a), prompt(moved), a.offset, "one image at two offsets")
        yield Pair("mm.order", prompt(a, late), prompt(late, a), None, "media listed in two orders")
        sound = image("f" * 64, 1)
        yield Pair(
            "mm.overlap", prompt(a, sound), prompt(b, sound), a.offset, "two items on one span"
        )
        yield Pair(
            "mm.truncated", prompt(a), prompt(a, chunks=2), None, "a prefix that ends in an image"
        )

    def _lora_pairs(self) -> Iterator[Pair]:
        prompt = self.prompt
        plain = self.prompt()
        old = LoRA("sql", "ab12")
        new = LoRA("chat", "cd34")
        image = self._image("e" * 64, 2)
        start = 2 * self._size + self._size // 2
        yield Pair("lora.name", prompt(lora=old), prompt(lora=new), 0, "two adapters")
        yield Pair("lora.name", prompt(lora=old), plain, 0, "an adapter and the base model")
        yield Pair(
            "lora.name",
            prompt(image, lora=old),
            prompt(image, lora=new),
            0,
            "two adapters, before an image",
        )
        yield Pair(
            "lora.name",
            prompt(lora=old),
            prompt(cache_salt="sql"),
            0,
            "an adapter and a salt of its name",
        )
        yield Pair(
            "lora.digest",
            prompt(lora=old),
            prompt(lora=LoRA("sql", "ef56")),
            0,
            "one name with new weights",
        )
        yield Pair(
            "lora.digest",
            prompt(lora=old),
            prompt(lora=LoRA("copy", "ab12")),
            None,
            "one adapter under two names",
        )
        yield Pair(
            "lora.start",
            prompt(lora=LoRA("sql", "ab12", start)),
            plain,
            start,
            "an activated adapter and the base model",
        )

    def _embedding_pairs(self) -> Iterator[Pair]:
        count = CHUNKS * self._size
        at = 2 * self._size

        def embedded(row: bytes | None) -> Request:
            rows: list[bytes | None] = [sha256(b"%d" % n).digest() for n in range(count)]
            rows[at] = row
            return Request([0] * count, prompt_embeds=PromptEmbeds(tuple(rows)))

        zeros = embedded(bytes(32))
        yield Pair("prompt_embeds.rows", zeros, embedded(b"\1" * 32), at, "two embedding prompts")
        yield Pair("prompt_embeds.mask", zeros, embedded(None), at, "equal rows under two masks")

    def untrustworthy(self) -> Iterator[tuple[str, Request, str]]:
        """Requests whose media must get no key, as (field, request, story)."""
        counter = self._image("renderer0-mm-1-image-0", 1)
        uuid = self._image("uuid:1", 1)
        yield "mm.counter_id", self.prompt(counter), "a per-process counter as a media id"
        yield "mm.uuid", self.prompt(uuid), "an unsalted client's uuid as a media id"
