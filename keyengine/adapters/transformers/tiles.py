"""Pairs the pixel tiles of a SmolVLM or Idefics3 prompt with their runs of image tokens.

The processor cuts an image into tiles, and a video into frames. The model encodes each on its own
and puts the results into the runs in order. So the tile is the unit of identity, and a prompt can
be resumed exactly between any two.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from keyengine.errors import IdentityError, RequestError
from keyengine.request.content import media_id
from keyengine.request.identity import Media

MODEL_TYPES = ("idefics3", "smolvlm")
PIXEL_INPUTS = ("pixel_values", "pixel_attention_mask")


class Tile(NamedTuple):
    position: int  # on axis 1 of pixel_values
    start: int
    end: int


def find_tiles(inputs: Mapping[str, Any], tokens: Sequence[int], image_token: int) -> list[Tile]:
    pixels, mask = (inputs.get(name) for name in PIXEL_INPUTS)
    if pixels is None:
        return []
    shape = tuple(getattr(pixels, "shape", ()))
    if len(shape) != 5 or shape[0] != 1 or (mask is not None and mask.shape[:2] != shape[:2]):
        raise RequestError(
            f"pixel_values has shape {shape}; pass (1, tiles, channels, height, width) and a mask "
            "for each tile, as the SmolVLM and Idefics3 processors do with return_tensors='pt'"
        )
    # The model takes a tile of zeros for padding.
    positions = [position for position, tile in enumerate(pixels[0]) if tile.any()]
    runs = []
    at = 0
    for token, group in groupby(tokens):
        length = sum(1 for _ in group)
        if token == image_token:
            runs.append((at, at + length))
        at += length
    if len(runs) != len(positions) or len({end - start for start, end in runs}) > 1:
        raise IdentityError(
            f"the prompt has {len(runs)} runs of image tokens for {len(positions)} tiles, or runs "
            "of unequal length; pass the processor's output whole",
            reason="media_positions",
        )
    return [Tile(position, *run) for position, run in zip(positions, runs, strict=True)]


def marked_image_token(inputs: Mapping[str, Any], tokens: Sequence[int]) -> int:
    """The image token, for a caller without the model: it fills most of what is marked as media."""
    marks = inputs.get("mm_token_type_ids")
    flags = [] if marks is None else marks[0]
    marked = Counter(token for token, flag in zip(tokens, flags, strict=False) if flag)
    if not marked:
        raise IdentityError(
            "the inputs have pixel_values, and nothing tells where they go; pass the model, call "
            "the processor with return_mm_token_type_ids=True, or list the media under 'mm'",
            reason="media_positions",
        )
    return marked.most_common(1)[0][0]


def tile_media(inputs: Mapping[str, Any], tiles: Sequence[Tile]) -> list[Media]:
    """Processed pixels are what the model sees, so these ids cover every processor option."""
    arrays = [inputs[name][0] for name in PIXEL_INPUTS if inputs.get(name) is not None]
    return [
        Media(media_id([array[position] for array in arrays]), start, end - start)
        for position, start, end in tiles
    ]


def resume_point(tiles: Sequence[Tile], cached: int) -> int:
    """Resuming inside a run would pair the rest of it with the wrong features."""
    return next((tile.start for tile in tiles if tile.start < cached < tile.end), cached)


def without_cached_tiles(
    inputs: Mapping[str, Any], tiles: Sequence[Tile], cached: int
) -> dict[str, Any]:
    """The inputs, with only those tiles that the model has yet to see."""
    remaining = [tile.position for tile in tiles if tile.start >= cached]
    kept = dict(inputs)
    for name in PIXEL_INPUTS:
        if (array := kept.pop(name, None)) is not None and remaining:
            kept[name] = array[:, remaining]
    return kept
