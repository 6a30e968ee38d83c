"""Turns the model inputs of one `generate` call into a `Request`."""

from collections.abc import Mapping
from typing import Any

from keyengine.adapters.transformers import tiles as tiling
from keyengine.adapters.transformers.lora import LoadedLoRAs
from keyengine.errors import IdentityError, RequestError, quote, unknown_name
from keyengine.request import Request
from keyengine.request.identity import LoRA

IDENTITY = ("mm", "lora", "cache_salt", "tags", "extra")
MODEL_INPUTS = (
    *("input_ids", "inputs_embeds", "attention_mask", "mm_token_type_ids"),
    *tiling.PIXEL_INPUTS,
)


def to_request(engine_request: Mapping[str, Any], model: Any = None) -> Request:
    """The request for one sequence, from a tokenizer's or a processor's output.

    The mapping may also hold `mm`, `lora`, `cache_salt`, `tags` and `extra`, as `Request` takes
    them. `mm` replaces the ids that would be made from the pixels. `model` tells the image token
    and the active PEFT adapter.
    """
    request, _ = read_inputs(engine_request, model, LoadedLoRAs())
    return request


def read_inputs(
    inputs: Mapping[str, Any], model: Any, loras: LoadedLoRAs
) -> tuple[Request, list[tiling.Tile]]:
    given = present(inputs)
    for name in given:
        if name not in MODEL_INPUTS and name not in IDENTITY:
            raise IdentityError(
                f"{unknown_name('input', name, MODEL_INPUTS + IDENTITY)}; it may change the KV, so "
                "it is not skipped",
                reason="unknown_field",
            )
    request = _text_request(given)
    identity = {name: given[name] for name in IDENTITY if name in given}
    tiles = []
    if "pixel_values" in given and (model is not None or "mm" not in given):
        tiles = tiling.find_tiles(given, request.tokens, _image_token(given, request, model))
        if "mm" not in given:
            identity["mm"] = tiling.tile_media(given, tiles)
    if model is not None:
        if "lora" in given:
            raise RequestError("the model tells which adapter is active; leave 'lora' out")
        identity["lora"] = active_lora(given, request, model, loras)
    request = request.replace(**identity)
    if "pixel_values" in given and "mm" in given:
        _check_covered(request, tiles)
    return request, tiles


def active_lora(
    inputs: Mapping[str, Any], request: Request, model: Any, loras: LoadedLoRAs
) -> LoRA | None:
    is_text = not inputs.keys() & {"pixel_values", "inputs_embeds"}
    return loras.active(model, request.tokens if is_text else None)


def present(inputs: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(inputs, Mapping):
        raise RequestError(f"the inputs are {quote(inputs)}; pass the processor's output")
    return {name: value for name, value in inputs.items() if value is not None}


def _text_request(given: Mapping[str, Any]) -> Request:
    ids = _only_row(given, "input_ids", 2)
    embeds = _only_row(given, "inputs_embeds", 3)
    if ids is None and embeds is None:
        raise RequestError("the inputs have neither input_ids nor inputs_embeds; pass one")
    if embeds is not None and "pixel_values" in given:
        raise IdentityError(
            "nothing tells where pixel_values go among inputs_embeds; pass input_ids, or merge "
            "the image features into the embeddings",
            reason="media_positions",
        )
    # The model ignores ids beside embeddings. vLLM has zeros there too.
    request = Request(ids if embeds is None else [0] * len(embeds), prompt_embeds=embeds)
    mask = _only_row(given, "attention_mask", 2)
    if mask is not None:
        flags = mask.tolist() if hasattr(mask, "tolist") else list(mask)
        if flags != [1] * len(request.tokens):
            raise IdentityError(
                "attention_mask hides tokens, or has another length; pass an unpadded sequence",
                reason="attention_mask",
            )
    return request


def _only_row(given: Mapping[str, Any], name: str, batched_rank: int) -> Any:
    value = given.get(name)
    if value is None:
        return None
    if isinstance(value, list | tuple):
        is_batch = bool(value) and isinstance(value[0], list | tuple)
    elif getattr(value, "ndim", 0) in (batched_rank - 1, batched_rank):
        is_batch = value.ndim == batched_rank
    else:
        raise RequestError(f"{name} is {quote(value)} of no usable shape; pass one sequence")
    if is_batch and len(value) != 1:
        raise RequestError(f"{name} holds {len(value)} sequences; pass one", reason="batch")
    return value[0] if is_batch else value


def _image_token(given: Mapping[str, Any], request: Request, model: Any) -> int:
    if model is None:
        return tiling.marked_image_token(given, request.tokens)
    if model.config.model_type not in tiling.MODEL_TYPES:
        raise IdentityError(
            f"where a {quote(model.config.model_type)} model puts its images is not known; leave "
            "the model out, and list the media under 'mm'",
            reason="media_positions",
        )
    return int(model.config.image_token_id)


def _check_covered(request: Request, tiles: list[tiling.Tile]) -> None:
    if not request.mm or not all(
        any(item.offset <= tile.start and tile.end <= item.end for item in request.mm)
        for tile in tiles
    ):
        raise IdentityError(
            "'mm' leaves some of the pixel_values without an id; list every image, or leave 'mm' "
            "out",
            reason="placeholder",
        )
