"""Reads the JSON reply of vLLM's render endpoint. It imports neither vLLM nor torch."""

import json
import re
from collections.abc import Collection, Mapping
from types import SimpleNamespace
from typing import Any, cast

import msgspec
from msgspec import Struct

from keyengine.adapters.common.census import Census, Kind
from keyengine.adapters.vllm.fields import check_fields
from keyengine.adapters.vllm.interface import VLLMRequest
from keyengine.adapters.vllm.requests import lmcache_options, read_media
from keyengine.errors import IdentityError, RequestError, printable, quote
from keyengine.producers.mm_hash import is_counter_id
from keyengine.request import TAG_PREFIX, Request
from keyengine.request.identity import LoRA

# They label the request, or say how its output is parsed and sent.
_HARMLESS = frozenset(
    [
        *("request_id", "model", "priority", "token_offsets", "stream", "stream_options"),
        *("reasoning_ended", "reasoning_parser_kwargs", "parse_context", "output_mode"),
        "return_token_ids",
    ]
)
# They carry the content that the ids name.
_HARMLESS_FEATURES = frozenset(["kwargs_data", "kwargs_refs", "mm_metadata"])
_MARKS = ("content:", "uuid:")
_EMBEDDINGS = "prompt_embeds"  # a modality, where a prompt has both those and media


class _Span(Struct, forbid_unknown_fields=True):
    offset: int
    length: int
    is_embed: Any = None


class _Features(Struct):
    mm_hashes: dict[str, list[str]]
    mm_placeholders: dict[str, list[_Span]]


class _Reply(Struct):
    token_ids: list[Any]
    features: _Features | None = None
    sampling_params: dict[str, Any] | None = None
    cache_salt: str | None = None
    kv_transfer_params: dict[str, Any] | None = None
    ec_transfer_params: dict[str, Any] | None = None


def one_reply(reply: object) -> Mapping[str, Any]:
    """The object for one prompt, from what an HTTP client gives."""
    if isinstance(reply, str | bytes | bytearray):
        try:
            reply = json.loads(reply, object_pairs_hook=_without_repeats)
        except (ValueError, RecursionError):
            raise RequestError("this is no render reply: it is not JSON") from None
    if isinstance(reply, list):  # as /v1/completions/render gives
        if len(reply) != 1:
            raise RequestError(f"the reply has {len(reply)} prompts; pass each of its items alone")
        [reply] = reply
    if not isinstance(reply, Mapping):
        raise RequestError(f"the reply is {quote(reply)}; pass its JSON, as text, bytes or a dict")
    if "token_ids" not in reply and ("error" in reply or "detail" in reply):
        raise RequestError(f"the render server refused: {_complaint(reply)}", reason="render")
    return reply


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table = dict(pairs)
    if len(table) < len(pairs):
        raise RequestError("this is no render reply: an object in it has a name twice")
    return table


def _complaint(reply: Mapping[str, Any]) -> str:
    error = reply.get("error") or reply.get("detail")
    message = error.get("message") if isinstance(error, Mapping) else error
    # After a bracket, vLLM's message may repeat the request, with its prompt and salt.
    opening = re.split(r"[\[{\n]", str(message)[:200])[0].strip()
    return printable(opening) or "see its reply"


def carries_embeddings(reply: Mapping[str, Any]) -> bool:
    """A reply names a prompt's embeddings only if the prompt has media too."""
    features = reply.get("features")
    hashes = features.get("mm_hashes") if isinstance(features, Mapping) else None
    return isinstance(hashes, Mapping) and bool(hashes.get(_EMBEDDINGS))


def read_reply(
    reply: Mapping[str, Any], *, lora: LoRA | None = None, waive: Collection[str] = ()
) -> Request:
    """The request that an engine would see. A reply does not say which LoRA was asked for.

    Raises `IdentityError` for a field that may change KV and is in no key.
    """
    try:
        parsed = msgspec.convert(reply, _Reply)
    except msgspec.ValidationError as error:
        raise RequestError(f"this is no render reply: {printable(error)[:200]}") from None
    _refuse_unread(reply, {*_Reply.__struct_fields__, *_HARMLESS, *waive})
    if parsed.features is not None:
        known = {*_Features.__struct_fields__, *_HARMLESS_FEATURES, *waive}
        _refuse_unread(reply["features"], known)
    source = _as_engine_request(parsed)
    check_fields(source, waive)
    sampling = [f"sampling_params.{name}" for name in parsed.sampling_params or ()]
    Census.of("vllm").check_request(Kind.REQUEST, sampling, waive)
    options = lmcache_options(source)
    untagged = [name for name in options if not name.startswith(TAG_PREFIX)]
    Census.of("lmcache").check_request(Kind.TRANSFER, untagged, waive)
    # Releases that mark neither kind of id pass a client's uuid on as if it were a hash.
    hashes = {} if parsed.features is None else parsed.features.mm_hashes
    ids = [each for modality in hashes.keys() - {_EMBEDDINGS} for each in hashes[modality]]
    is_marked = all(identifier.startswith(_MARKS) for identifier in ids)
    return Request(
        parsed.token_ids,
        mm=read_media(source.mm_features, lora is not None, mark_uuids=not is_marked),
        lora=lora,
        cache_salt=parsed.cache_salt,
        request_configs=options,
    )


def _refuse_unread(table: Mapping[str, Any], known: Collection[str]) -> None:
    for name, value in table.items():
        if name not in known and value is not None:
            raise IdentityError(
                f"the render reply has {quote(name)}, and keyengine does not know whether that "
                "changes KV",
                reason="unlisted_field",
            )


def _as_engine_request(reply: _Reply) -> VLLMRequest:
    """So that it is checked and read by the code that an engine's requests go through."""
    arguments = (reply.sampling_params or {}).get("extra_args") or {}
    if not isinstance(arguments, dict):
        raise RequestError(f"extra_args is {quote(arguments)}; expected an object")
    hoisted = {
        "kv_transfer_params": reply.kv_transfer_params,
        "ec_transfer_params": reply.ec_transfer_params,
    }
    extra_args = arguments | {name: table for name, table in hoisted.items() if table}
    stand_in = SimpleNamespace(
        sampling_params=SimpleNamespace(extra_args=extra_args),
        lora_request=None,
        mm_features=[] if reply.features is None else _media_features(reply.features),
    )
    return cast(VLLMRequest, stand_in)


def _media_features(features: _Features) -> list[SimpleNamespace]:
    counts = [
        {modality: len(items) for modality, items in table.items() if items}
        for table in (features.mm_hashes, features.mm_placeholders)
    ]
    if counts[0] != counts[1]:
        raise IdentityError(
            "a media item has no identifier or no position, so no key can bind it",
            reason="media_incomplete",
        )
    found = [
        SimpleNamespace(identifier=name, mm_hash=name, mm_position=span, modality=modality)
        for modality, names in features.mm_hashes.items()
        for name, span in zip(names, features.mm_placeholders.get(modality, ()), strict=True)
    ]
    if any(is_counter_id(feature.identifier) for feature in found):
        raise IdentityError(
            "the render server numbers media and does not hash it, so an engine saw other ids; "
            "start it with --mm-processor-cache-gb above 0",
            reason="counter_id",
        )
    return sorted(found, key=lambda feature: feature.mm_position.offset)
