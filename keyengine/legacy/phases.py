"""What each phase of a migration reads and writes. No other module compares a phase's name."""

from typing import TYPE_CHECKING, Protocol, Self

from msgspec import Struct

from keyengine.key import SCHEMA

if TYPE_CHECKING:
    from keyengine.config import Config


class _Keying(Protocol):
    @property
    def config(self) -> "Config": ...
    @property
    def clean_for_matches(self) -> bool: ...


def is_migrating(phase: str) -> bool:
    """Whether the phase has legacy keys at all."""
    return phase != "native"


class PhasePolicy(Struct, frozen=True):
    """Holds for a whole engine. One request may still get no legacy keys; see `losses`."""

    is_migrating: bool
    uses_schema_2: bool  # a phase that reads it also writes it
    reads_legacy: bool
    writes_legacy: bool
    legacy_schema: int

    @classmethod
    def of(cls, engine: _Keying) -> Self:
        config = engine.config
        is_legacy_only = config.phase == "legacy"
        reads_legacy = is_legacy_only or (config.phase == "dual" and engine.clean_for_matches)
        return cls(
            is_migrating=is_migrating(config.phase),
            uses_schema_2=not is_legacy_only,
            reads_legacy=reads_legacy,
            writes_legacy=is_legacy_only or (reads_legacy and config.write_legacy),
            legacy_schema=config.legacy.schema,
        )

    @property
    def reads(self) -> tuple[int, ...]:
        """The schemas that are read, the preferred one first."""
        current = (SCHEMA,) if self.uses_schema_2 else ()
        return (*current, self.legacy_schema) if self.reads_legacy else current
