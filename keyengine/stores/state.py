"""What a store records about itself: its schema version, and the migration steps applied."""

from typing import Literal

import msgspec
from msgspec import Struct

from keyengine.errors import StoreError, quote
from keyengine.key import SCHEMA
from keyengine.stores.base import Store

FORMAT = 1
_RECORD = "state"


class StepState(Struct, frozen=True, forbid_unknown_fields=True):
    """One script's progress for one deployment. Several models can share a store."""

    script: str
    deployment: str
    from_schema: int
    to_schema: int
    status: Literal["started", "applied", "pruned"]


class StoreState(Struct, frozen=True, forbid_unknown_fields=True):
    format: int = FORMAT
    schema: int | None = None  # None until a migration stamps the store
    steps: tuple[StepState, ...] = ()


def read_state(store: Store) -> StoreState:
    content = store.read_record(_RECORD)
    if content is None:
        return StoreState()
    try:
        head = msgspec.json.decode(content, type=dict)
        if head.get("format") != FORMAT or head.get("schema") not in (None, *range(SCHEMA + 1)):
            raise StoreError(
                f"the store {store.url} has schema version {quote(head.get('schema'))} and record "
                f"format {quote(head.get('format'))}; this release knows schemas up to {SCHEMA} "
                f"and format {FORMAT}, so upgrade keyengine",
                reason="store_version",
            )
        return msgspec.convert(head, StoreState)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise StoreError(
            f"the state record of the store {store.url} is damaged ({error}); restore it, or "
            "remove it and run `keyengine migrate apply` again",
            reason="store_version",
        ) from None


def write_state(store: Store, state: StoreState) -> None:
    content = msgspec.json.format(msgspec.json.encode(state)) + b"\n"
    store.write_record(_RECORD, content if state.steps else None)
