"""Refuses a request that sets anything which changes KV, or might, and is in no key.

This runs for every request. What a class declares is compared with the census once.
"""

import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any

import msgspec

from keyengine.adapters.common.census import Census, Kind
from keyengine.adapters.vllm.interface import VLLMRequest
from keyengine.adapters.vllm.settings import default_of
from keyengine.errors import IdentityError

LMCACHE_PREFIX = "lmcache."


def check_fields(request: VLLMRequest, waived: Collection[str], first_item: int = 0) -> None:
    """Raises `IdentityError`. The media before `first_item` came with a part that has passed."""
    present = []
    # A `Request` declares no fields, so its attributes are compared each time.
    if _is_of_vllm(request.__class__) and not _usual_names().issuperset(request.__dict__):
        present += _unusual_attributes(request)
    sampling = request.sampling_params
    pooling = getattr(request, "pooling_params", None)
    arguments = None
    if sampling is not None:
        present += _unusual_fields(sampling, "sampling_params.")
        if arguments := sampling.extra_args:
            present += _keys(arguments, "extra_args.")
    if pooling is not None:
        present += _unusual_fields(pooling, "pooling_params.")
        present += _keys(getattr(pooling, "extra_kwargs", None), "extra_kwargs.")
    if request.lora_request is not None:
        present += _unusual_fields(request.lora_request, "lora_request.")
    for feature in request.mm_features[first_item:] if request.mm_features else ():
        present += _unusual_fields(feature, "mm_features.")
        present += _unusual_fields(feature.mm_position, "mm_features.mm_position.")
    if present:
        Census.of("vllm").check_request(Kind.REQUEST, present, waived)
    if (
        arguments
        or getattr(request, "kv_transfer_params", None)
        or getattr(request, "ec_transfer_params", None)
    ):
        _check_transfers(request, waived)


def transfer_params(request: VLLMRequest, name: str = "kv_transfer_params") -> Mapping[Any, Any]:
    """Connectors read the request's attribute, and workers the entry of `extra_args`."""
    sampling = request.sampling_params
    arguments = None if sampling is None else sampling.extra_args
    for_workers = arguments.get(name) if isinstance(arguments, dict) else None
    for_connectors = getattr(request, name, None)
    if not isinstance(for_workers, dict):
        for_workers = {}
    if for_connectors is for_workers or not isinstance(for_connectors, dict):
        return for_workers
    return for_connectors | for_workers


def _check_transfers(request: VLLMRequest, waived: Collection[str]) -> None:
    present = []
    if of_kv := transfer_params(request):
        present += [name for name in _keys(of_kv, "") if not name.startswith(LMCACHE_PREFIX)]
        # With media, vLLM finds the positions by itself.
        if of_kv.get("mrope_position_delta") and not _has_media(request):
            raise IdentityError(
                "the request sets mrope_position_delta, which shifts its positions and is in no "
                "key; send its media with it",
                reason="refused_field",
            )
    if of_encoder := transfer_params(request, "ec_transfer_params"):
        items = {feature.identifier for feature in request.mm_features or ()}
        others = {key: value for key, value in of_encoder.items() if key not in items}
        present += _keys(others, "ec_transfer_params.")
    if present:
        Census.of("vllm").check_request(Kind.TRANSFER, present, waived)


def _has_media(request: VLLMRequest) -> bool:
    features = request.mm_features or ()
    return any(getattr(feature, "modality", None) != "prompt_embeds" for feature in features)


def _keys(table: Any, prefix: str) -> list[str]:
    if not table or not isinstance(table, Mapping):
        return []
    return [f"{prefix}{key}" for key, value in table.items() if value is not None]


def _unusual_attributes(request: VLLMRequest) -> list[str]:
    attributes = vars(request)
    unusual = attributes.keys() - _usual_names()
    return [name for name in unusual if not _is_blank(attributes[name])]


def _unusual_fields(record: Any, prefix: str) -> list[str]:
    watched = _watched_fields(record.__class__, prefix)
    if not watched:
        return []
    return [
        prefix + name
        for name, default in watched.items()
        if (getattr(record, name, default) == default) is not True  # an array compares to an array
    ]


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, int | str | list | dict | tuple | set) and not value)


@functools.cache
def _is_of_vllm(cls: type) -> bool:
    """A caller's stand-in for a request is taken at its word."""
    return any(base.__module__.startswith("vllm.") for base in cls.__mro__)


@functools.cache
def _usual_names() -> frozenset[str]:
    return Census.of("vllm").allowed(Kind.REQUEST)


@functools.cache
def _watched_fields(cls: type, prefix: str) -> dict[str, Any]:
    """The defaults of the refused and the unlisted fields. For a supported release, none."""
    if not _is_of_vllm(cls):
        return {}
    return {
        name: default
        for name, default in declared_fields(cls).items()
        if prefix + name not in _usual_names()
    }


def declared_fields(cls: Any) -> dict[str, Any]:
    """The fields of a msgspec struct or a dataclass, with their defaults."""
    if issubclass(cls, msgspec.Struct):
        names = cls.__struct_fields__
        given = cls.__struct_defaults__
        defaults: list[Any] = [None] * (len(names) - len(given)) + list(given)
        # msgspec wraps a factory, and so an empty list or table, in an object of its own.
        made = [each.factory() if hasattr(each, "factory") else each for each in defaults]
        return dict(zip(names, made, strict=True))
    return {field.name: default_of(field) for field in dataclasses.fields(cls)}
