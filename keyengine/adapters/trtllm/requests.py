"""Reads an `LlmRequest`. Releases differ in their fields, so each is read only where it exists."""

import struct
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import pairwise
from typing import Any

from keyengine.adapters.common.media import media_from_runs
from keyengine.adapters.trtllm.fields import check_fields, field
from keyengine.errors import IdentityError, RequestError, quote
from keyengine.request import Request
from keyengine.request.content import adapter_digest
from keyengine.request.identity import LoRA, Media

_RUN_FIELDS = ("item_run_cu_offsets", "run_positions", "run_lengths")


def to_request(
    engine_request: Any,
    *,
    adapters: Mapping[int, LoRA] | None = None,
    placeholder_token_ids: Collection[int] = (),
    waive: Collection[str] = (),
) -> Request:
    """The request for beam 0 of an `LlmRequest`.

    `adapters` gives the LoRA behind each `lora_task_id`. Without it, the folder that the request
    names is digested on each call. `placeholder_token_ids` find the end of an item with gaps, in
    releases that do not list its runs. `waive` is the config's.
    """

    def find_lora(task: int, folder: str | None) -> LoRA:
        if adapters is not None and task in adapters:
            return adapters[task]
        return LoRA(digest=adapter_digest(known_folder(task, folder)))

    return read_request(engine_request, find_lora, placeholder_token_ids, waive)


def read_request(
    source: Any,
    find_lora: Callable[[int, str | None], LoRA],
    placeholders: Collection[int],
    waived: Collection[str],
) -> Request:
    if not callable(getattr(source, "get_tokens", None)):
        raise RequestError(f"the request is {quote(source)}; pass TensorRT-LLM's LlmRequest")
    request = Request(source.get_tokens(0))
    task = field(source, "lora_task_id")
    folder = field(source, "py_lora_path")
    if task is None and (folder or field(source, "lora_weights") is not None):
        raise IdentityError("the request has an adapter without a lora_task_id; give it one")
    salt = field(source, "cache_salt")
    salt_id = field(source, "cache_salt_id")
    media = _media(source, request.tokens, placeholders)
    check_fields(source, waived)
    return request.replace(
        mm=media,
        lora=None if task is None else find_lora(task, folder),
        cache_salt=salt or (None if salt_id is None else f"trtllm-salt-id:{salt_id}"),
    )


def known_folder(task: int, folder: str | None) -> str:
    if not folder:
        raise IdentityError(
            f"lora_task_id {quote(task)} is a number that another process may give to another "
            "adapter; pass `adapters`, or load the adapter from a PEFT folder",
            reason="adapter_unknown",
        )
    return folder


def _media(source: Any, tokens: Sequence[int], placeholders: Collection[int]) -> list[Media]:
    hashes, starts, lengths, bounds, run_starts, run_lengths = (
        field(source, f"multimodal_{name}") or []
        for name in ("hashes", "positions", "lengths", *_RUN_FIELDS)
    )
    # A text prompt for an M-RoPE model has this one entry too.
    payload = set(field(source, "py_multimodal_data") or ()) - {"mrope_config"}
    if not hashes and (payload or field(source, "multimodal_embedding") is not None):
        raise IdentityError(
            "the request has media without multimodal_hashes; enable block reuse, and use a model "
            "whose input processor hashes its media",
            reason="media_unhashed",
        )
    if not len(hashes) == len(starts) == len(lengths):
        raise _misplaced(f"{len(hashes)} hashes, {len(starts)} positions, {len(lengths)} lengths")
    identifiers = [_identifier(words) for words in hashes]
    if not (bounds or run_starts or run_lengths):
        media = list(map(Media, identifiers, starts, lengths))
        return _across_gaps(media, tokens, placeholders) if placeholders else media
    is_whole = len(bounds) == len(hashes) + 1 and bounds[0] == 0
    if not (is_whole and bounds[-1] == len(run_starts) == len(run_lengths)):
        raise _misplaced("runs that do not match its items")
    runs = list(zip(run_starts, run_lengths, strict=True))
    return media_from_runs(
        (identifier, runs[first:last])
        for identifier, (first, last) in zip(identifiers, pairwise(bounds), strict=True)
    )


def _misplaced(found: str) -> RequestError:
    return RequestError(
        f"the request's media have {found}; pass the request as the engine built it",
        reason="media_positions",
    )


def _identifier(words: Any) -> str:
    """The hex digest that TensorRT-LLM cut into signed words."""
    try:
        return struct.pack(">8i", *words).hex()
    except (struct.error, TypeError):
        raise RequestError("a multimodal hash is not eight signed 32-bit integers") from None


def _across_gaps(
    media: list[Media], tokens: Sequence[int], placeholders: Collection[int]
) -> list[Media]:
    """A length may count media tokens only, so the item can go on past `offset + length`."""
    in_order = sorted(media, key=lambda item: item.offset)
    limits = [item.offset for item in in_order[1:]] + [len(tokens)]
    widened = []
    for item, limit in zip(in_order, limits, strict=False):
        positions = range(item.offset, min(limit, len(tokens)))
        own = [at for at in positions if tokens[at] in placeholders][: item.length]
        end = max(item.end, own[-1] + 1 if own else 0)
        widened.append(Media(item.identifier, item.offset, end - item.offset))
    return widened
