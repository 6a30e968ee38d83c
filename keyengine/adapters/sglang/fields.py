"""Holds the fields that a `Req` sets against the census."""

import functools
from collections.abc import Collection
from typing import Any

from keyengine.adapters.common.census import Census, Kind, Role
from keyengine.errors import IdentityError

# Each changes the KV through the attention mask or the positions.
UNKEYED = ("token_type_ids", "multi_item_delimiter_indices", "decision_layout", "dllm_config")
_RECORDS = ("sampling_params", "multimodal_inputs")
_OUR_NOTE = "_keyengine"


def check_fields(req: Any, waived: Collection[str]) -> None:
    """Refuse a request that sets what no key holds, or what nobody has read."""
    unkeyed = [name for name in UNKEYED if getattr(req, name, None) is not None]
    if unkeyed or req.bidir_prefix_len >= 0:
        name = unkeyed[0] if unkeyed else "bidir_prefix_len"
        raise IdentityError(f"the request has {name}, which no key covers; leave it out")
    if _may_have_callers_positions(req.multimodal_inputs):
        raise IdentityError(
            "the request brings a processor's output, and with it maybe its own mrope_positions, "
            "which no key covers; send the media themselves",
            reason="refused_field",
        )
    present = _in_doubt(req, "")
    for name in _RECORDS:
        present += _in_doubt(getattr(req, name, None), f"{name}.")
    Census.of("sglang").check_request(Kind.REQUEST, present, waived)


def _may_have_callers_positions(inputs: Any) -> bool:
    return getattr(inputs, "mrope_positions", None) is not None and any(
        item.format.name == "PROCESSOR_OUTPUT" or "mrope_positions" in item.model_specific_data
        for item in inputs.mm_items
    )


def _in_doubt(record: object, prefix: str) -> list[str]:
    """The refused and the unlisted fields that `record` sets."""
    names = {*getattr(record, "__dict__", ()), *getattr(record, "__struct_fields__", ())}
    doubtful = sorted(names - _allowed(prefix))
    return [prefix + name for name in doubtful if _is_set(getattr(record, name))]


@functools.cache
def _allowed(prefix: str) -> frozenset[str]:
    census = Census.of("sglang")
    allowed = {_OUR_NOTE}
    for name in census.names(Kind.REQUEST):
        group = census.group(Kind.REQUEST, name)
        if group and name.startswith(prefix) and (group.checked or group.role is not Role.REFUSED):
            allowed.add(name.removeprefix(prefix))
    return frozenset(allowed)


def _is_set(value: object) -> bool:
    """A zero counts, since it may be a position or an index."""
    is_empty = isinstance(value, str | list | tuple | dict | set) and not value
    return value is not None and value is not False and not is_empty
