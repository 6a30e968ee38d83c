"""Every refusal is a `KeyEngineError`. Messages never quote a salt or a valid token."""

import difflib
from collections.abc import Iterable

_LONGEST_QUOTE = 80


class KeyEngineError(Exception):
    """Base of all refusals. `reason` is a short, stable label for counters and wire replies."""

    reason = "error"

    def __init__(self, message: str, *, reason: str | None = None) -> None:
        super().__init__(message)
        if reason is not None:
            self.reason = reason


class ConfigError(KeyEngineError):
    """A setting is missing, unknown or contradictory."""

    reason = "config"


class RequestError(KeyEngineError):
    """One request cannot be keyed. Other requests are unaffected."""

    reason = "invalid_request"


class LimitError(RequestError):
    """The request is past a documented limit."""

    reason = "limit"


class IdentityError(RequestError):
    """The request is well formed, but a key would lose its identity or could not be trusted."""

    reason = "uncovered_identity"


class ProducerError(RequestError):
    """A producer raised, or returned something that is no extra key."""

    reason = "producer"


class KeyFormatError(KeyEngineError):
    """A text is not a key of a known schema."""

    reason = "key_format"


class LogError(KeyEngineError):
    """A request log, or one of its lines, cannot be read."""

    reason = "log"


class StoreError(KeyEngineError):
    """A store is unreachable, unwritable or of an unknown version."""

    reason = "store"


class MigrationError(KeyEngineError):
    """A migration step cannot go on safely."""

    reason = "migration"


def quote(value: object) -> str:
    """Show a user's value in a message: short, and with control characters escaped."""
    if isinstance(value, int) and value.bit_length() > 128:
        return f"an integer of {value.bit_length()} bits"
    if isinstance(value, str | bytes):
        return repr(value[:_LONGEST_QUOTE]) + ("..." if len(value) > _LONGEST_QUOTE else "")
    if value is None or isinstance(value, int | float):
        return repr(value)
    return f"a value of type {type(value).__name__}"


def printable(value: object) -> str:
    """`value` as one line of text that cannot steer a terminal or reorder a page."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def unknown_name(kind: str, name: object, known: Iterable[str]) -> str:
    """Say that `name` is unknown, with the nearest known one or else all of them."""
    choices = sorted(known)
    spelled = name[:_LONGEST_QUOTE] if isinstance(name, str) else quote(name)
    nearest = difflib.get_close_matches(spelled, choices, n=1)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"known: {', '.join(choices) or 'none'}"
    return f"unknown {kind} {quote(name)} ({hint})"
