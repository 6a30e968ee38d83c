"""TensorRT-LLM's `LlmRequest`, as its KV cache connectors receive it.

Written from the published bindings, and not run against TensorRT-LLM, which needs a GPU. Releases
differ in their fields, so each is read only where it exists. See docs/tensorrt-llm.md.
"""

import os
import struct
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import pairwise
from typing import Any

from keyengine.adapters import sdk
from keyengine.adapters.bypass import Bypasses
from keyengine.adapters.transformers import model_config
from keyengine.config import Config, ConfigSource
from keyengine.content import adapter_digest, adapter_files
from keyengine.engine import KeyEngine
from keyengine.errors import IdentityError, KeyEngineError, RequestError, quote
from keyengine.identity import LoRA, Media
from keyengine.request import Request

__all__ = ["CarrierRequests", "to_config", "to_request"]

# Each changes the KV, and the request holds no stable name for it.
_UNKEYED = ("prompt_embedding_table", "position_ids", "encoder_tokens", "encoder_output_len")
_RUN_FIELDS = ("item_run_cu_offsets", "run_positions", "run_lengths")
# Such a draft model's KV at one position is computed from the next token.
_LOOKING_AHEAD = ("eagle", "mtp")


def to_request(
    engine_request: Any,
    *,
    adapters: Mapping[int, LoRA] | None = None,
    placeholder_token_ids: Collection[int] = (),
) -> Request:
    """The request for beam 0 of an `LlmRequest`.

    `adapters` gives the adapter behind each `lora_task_id`. Without it, the folder that the request
    names is digested on each call. `placeholder_token_ids` find the end of an item with gaps, in
    releases that do not list its runs.
    """

    def find_adapter(task: int, folder: str | None) -> LoRA:
        if adapters is not None and task in adapters:
            return adapters[task]
        return LoRA(digest=adapter_digest(_known_folder(task, folder)))

    return _read(engine_request, find_adapter, placeholder_token_ids)


def _read(
    source: Any, find_adapter: Callable[[int, str | None], LoRA], placeholders: Collection[int]
) -> Request:
    if not callable(getattr(source, "get_tokens", None)):
        raise RequestError(f"the request is {quote(source)}; pass TensorRT-LLM's LlmRequest")
    for name in _UNKEYED:
        if _field(source, name) is not None:
            raise IdentityError(f"the request has {name}, which no key covers; leave it out")
    request = Request(source.get_tokens(0))
    task, folder = _field(source, "lora_task_id"), _field(source, "py_lora_path")
    if task is None and (folder or _field(source, "lora_weights") is not None):
        raise IdentityError("the request has an adapter without a lora_task_id; give it one")
    salt, salt_id = _field(source, "cache_salt"), _field(source, "cache_salt_id")
    return request.replace(
        mm=_media(source, request.tokens, placeholders),
        lora=None if task is None else find_adapter(task, folder),
        cache_salt=salt or (None if salt_id is None else f"trtllm-salt-id:{salt_id}"),
    )


def _field(source: Any, name: str) -> Any:
    """Some releases bind as a method what others bind as a property."""
    value = getattr(source, name, None)
    return value() if callable(value) else value


def _known_folder(task: int, folder: str | None) -> str:
    if not folder:
        raise IdentityError(
            f"lora_task_id {quote(task)} is a number that another process may give to another "
            "adapter; pass `adapters`, or load the adapter from a PEFT folder",
            reason="adapter_unknown",
        )
    return folder


def _media(source: Any, tokens: Sequence[int], placeholders: Collection[int]) -> list[Media]:
    hashes, starts, lengths, bounds, run_starts, run_lengths = (
        _field(source, f"multimodal_{name}") or []
        for name in ("hashes", "positions", "lengths", *_RUN_FIELDS)
    )
    # A text prompt for an M-RoPE model has this one entry too.
    payload = set(_field(source, "py_multimodal_data") or ()) - {"mrope_config"}
    if not hashes and (payload or _field(source, "multimodal_embedding") is not None):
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
    return sdk.media_from_runs(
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


def to_config(llm_args: Any, hf_config: Any, settings: "ConfigSource | None" = None) -> Config:
    """The config for a connector's `TorchLlmArgs` and the model's Hugging Face config."""
    model = str(llm_args.model)
    quantization = getattr(llm_args, "quant_config", None)
    weights, kv = (getattr(quantization, n, None) for n in ("quant_algo", "kv_cache_quant_algo"))
    kv_format = str(getattr(llm_args.kv_cache_config, "dtype", "auto")).lower()
    if kv_format == "auto" and kv is not None:
        kv_format = str(getattr(kv, "value", kv)).lower()
    dtype = model_config.dtype_of(hf_config) if llm_args.dtype == "auto" else str(llm_args.dtype)
    speculation = getattr(llm_args, "speculative_config", None)
    method = str(getattr(speculation, "decoding_type", "")).lower()
    draft = [getattr(speculation, n, None) for n in ("speculative_model", "speculative_model_dir")]
    derived = {
        "model": model,
        "revision": model_config.resolved_revision(model, getattr(llm_args, "revision", None)),
        "kv_dtype": {"auto": dtype, "nvfp4": "uint8"}.get(kv_format, kv_format),
        "lookahead": int(method.startswith(_LOOKING_AHEAD)),
        "world_size": llm_args.tensor_parallel_size * llm_args.pipeline_parallel_size,
        "phase": "native",
        "target": "lmcache-mp",
        "namespace": model_config.namespace_of(
            hf_config,
            quantization=weights,
            quantized_kv=kv_format != "auto" and [kv_format, dtype],
            draft=method and [method, *draft],
            model_kwargs=getattr(llm_args, "model_kwargs", None),
        ),
        "layout": {
            "engine": "tensorrt-llm",
            "tokens_per_block": llm_args.kv_cache_config.tokens_per_block,
            "tensor_parallel_size": llm_args.tensor_parallel_size,
        },
    }
    return model_config.merge_config(derived, settings, fixed=("phase", "target"))


class CarrierRequests:
    """Dresses requests for LMCache's stock connectors, which read nothing but their tokens."""

    def __init__(self, engine: KeyEngine, adapters: Mapping[int, LoRA] | None = None) -> None:
        sdk.model_name(engine)  # a config that has no carrier tokens fails at start-up
        self._engine, self._stated = engine, dict(adapters or {})
        self._loaded: dict[int, tuple[object, LoRA]] = {}
        self._bypasses = Bypasses()

    @property
    def bypasses(self) -> dict[str, int]:
        """How many requests went without the cache, by reason."""
        return self._bypasses.counts

    def wrap(self, engine_request: Any) -> Any:
        """The request, except that `get_tokens` gives carrier tokens, or none if it is refused."""
        placeholders = self._engine.config.placeholder_token_ids
        try:
            request = _read(engine_request, self._find_adapter, placeholders)
            return _Carrier(engine_request, sdk.address(self._engine, request).tokens)
        except KeyEngineError as error:
            self._bypasses.record(error)
            return _Carrier(engine_request, [])

    def _find_adapter(self, task: int, folder: str | None) -> LoRA:
        """The engine keeps an adapter by its number, and may or may not read the files again."""
        if task in self._stated:
            return self._stated[task]
        folder = _known_folder(task, folder)
        files = _file_states(folder)
        if task not in self._loaded:
            self._loaded[task] = files, LoRA(digest=adapter_digest(folder))
        if self._loaded[task][0] != files:
            self._loaded[task] = None, self._loaded[task][1]  # going back proves nothing either
            raise IdentityError(
                f"the files behind lora_task_id {task} changed, so it is unknown which weights are "
                "loaded; give the new adapter a new id",
                reason="adapter_changed",
            )
        return self._loaded[task][1]


def _file_states(folder: str) -> list[tuple[int, int, int]]:
    try:
        states = [os.stat(path) for path in adapter_files(folder)]
    except OSError:
        return []
    return [(state.st_ino, state.st_size, state.st_ctime_ns) for state in states]


class _Carrier:
    def __init__(self, source: Any, tokens: list[int]) -> None:
        self._source, self._tokens = source, tokens

    def get_tokens(self, beam: int) -> list[int]:
        return list(self._tokens)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)
