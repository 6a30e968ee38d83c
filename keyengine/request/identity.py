"""The parts of a request that change its KV without changing its tokens."""

from typing import Any, Self

from msgspec import Struct
from msgspec.structs import force_setattr

from keyengine.errors import RequestError
from keyengine.request.arrays import read_array
from keyengine.request.limits import MAX_POSITION, check_position, check_text, check_token_count
from keyengine.request.rows import digest_rows


class Media(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """An image, a video or a sound that fills `length` tokens from `offset`.

    `legacy_identifier` is the id that stock LMCache saw, where that differs. Schema 2 ignores it.
    """

    identifier: str
    offset: int
    length: int
    legacy_identifier: str | None = None

    def __post_init__(self) -> None:
        check_text("media identifier", self.identifier)
        offset = self.offset
        if type(offset) is not int or not 0 <= offset <= MAX_POSITION:
            force_setattr(self, "offset", check_position("media offset", offset))
        length = self.length
        if type(length) is not int or not 1 <= length <= MAX_POSITION:
            force_setattr(self, "length", check_position("media length", length, least=1))
        if self.legacy_identifier is not None:
            check_text("media legacy_identifier", self.legacy_identifier)

    @property
    def end(self) -> int:
        return self.offset + self.length


class LoRA(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A LoRA, active from token `start`. Its `digest` identifies it if given, else its name."""

    name: str = ""
    digest: str | None = None
    start: int = 0

    def __post_init__(self) -> None:
        if self.digest is not None:
            check_text("lora digest", self.digest)
        check_text("lora name", self.name, allow_empty=self.digest is not None)
        start = self.start
        if type(start) is not int or not 0 <= start <= MAX_POSITION:
            force_setattr(self, "start", check_position("lora start", start))


class PromptEmbeds(Struct, frozen=True, forbid_unknown_fields=True):
    """An embedding prompt: a digest for each position from 0, or None where a token stands."""

    rows: tuple[bytes | None, ...]

    def __post_init__(self) -> None:
        if not isinstance(self.rows, list | tuple) or not all(
            row is None or (isinstance(row, bytes) and len(row) == 32) for row in self.rows
        ):
            raise RequestError(
                "prompt_embeds rows must be 32-byte digests or None; use PromptEmbeds.from_array"
            )
        force_setattr(self, "rows", tuple(self.rows))
        check_token_count(len(self.rows))

    @classmethod
    def from_array(cls, embeddings: Any, is_token_ids: Any = None) -> Self:
        """Digest a (positions, hidden) array. Rows where `is_token_ids` is true are not read."""
        array = read_array(embeddings, "prompt_embeds")
        shape = array.shape
        if len(shape) != 2 or not shape[1]:
            raise RequestError(f"prompt_embeds has shape {shape}; pass (positions, hidden size)")
        check_token_count(shape[0])
        mask = bytes(shape[0]) if is_token_ids is None else _read_mask(is_token_ids, shape[0])
        embeds = cls(())
        # These rows need no check, which costs as much as hashing a narrow one.
        force_setattr(embeds, "rows", digest_rows(array, mask))
        return embeds


def _read_mask(mask: Any, positions: int) -> bytes:
    try:
        flags = mask.tolist() if hasattr(mask, "tolist") else mask
        is_flat = isinstance(flags, list | tuple) and all(flag in (0, 1) for flag in flags)
    except (RuntimeError, ValueError):  # a tensor without dense data, or a list of arrays
        is_flat = False
    if not is_flat:
        raise RequestError("is_token_ids is not a flat sequence of booleans; pass one for each row")
    if len(flags) != positions:
        raise RequestError(
            f"is_token_ids has {len(flags)} entries and prompt_embeds {positions} rows; "
            "pass one for each row"
        )
    return bytes(map(bool, flags))
