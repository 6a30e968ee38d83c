"""Runs an engine's producers on a request, and refuses identity that none of them covers."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from keyengine.errors import IdentityError, ProducerError, RequestError, quote
from keyengine.producers.base import Producer
from keyengine.producers.loader import BUILT_IN
from keyengine.producers.placeholder_substitution import PlaceholderSubstitution
from keyengine.request import IDENTITY_FIELDS, Request, values
from keyengine.request.extra_key import EncodedKey, ExtraKey, encoded_key
from keyengine.request.request import for_one_reader


class Step(NamedTuple):
    """One producer. A built-in one speaks only of its `field`; a plugin has none."""

    name: str
    field: str | None
    run: Callable[[Request], list[EncodedKey]]


class ProducerRunner:
    def __init__(self, producers: Sequence[Producer]) -> None:
        self.producers = tuple(producers)
        self.substitutes = any(isinstance(each, PlaceholderSubstitution) for each in producers)
        self.steps = [
            _step(each) for each in producers if type(each) is not PlaceholderSubstitution
        ]
        self.plugins = [step for step in self.steps if step.field is None]
        self._covered = frozenset(field for producer in producers for field in producer.covers)

    def check_covered(self, fields: Sequence[str], legacy_only: bool = False) -> None:
        """`fields` are a request's `identity_fields()`."""
        for field in fields:
            if field in self._covered or (field == "mm" and legacy_only and self.substitutes):
                continue
            fix = (
                f"add {'mm_hash' if field == 'mm' else field!r} to 'producers'"
                if field in IDENTITY_FIELDS
                else "add the plugin that covers it to 'producers', or leave the field out"
            )
            raise IdentityError(
                f"the request has {quote(field)}, which no configured producer covers; {fix}"
            )

    def extras(self, request: Request, fields: Sequence[str] | None = None) -> list[EncodedKey]:
        """A caller that has the request's `fields` at hand can pass them."""
        if fields is None:
            fields = request.identity_fields()
        extras = []
        for _, field, run in self.steps:
            if field is None or field in fields:
                extras += run(request)
        return extras

    def __reduce__(self) -> tuple[Any, ...]:
        return ProducerRunner, (self.producers,)


def _step(producer: Producer) -> Step:
    name = producer.name
    run = partial(_run, name, producer.extra_keys)
    if type(producer) is not BUILT_IN.get(name):
        return Step(name, None, run)
    [field] = producer.covers
    # `encoded_keys` gives the same for a request that has the field, with no check repeated.
    return Step(name, field, getattr(producer, "encoded_keys", run))


def _run(
    name: str, extra_keys: Callable[[Request], Iterable[ExtraKey]], request: Request
) -> list[EncodedKey]:
    extras = []
    try:
        for key in extra_keys(for_one_reader(request)):
            if not isinstance(key, ExtraKey):
                raise TypeError(f"it gave a {type(key).__name__} where an ExtraKey belongs")
            extras.append(encoded_key((name, _encode(name, key), key.start, key.end)))
    except RequestError:
        raise
    except Exception as error:
        # Its message and its traceback could show the salt, in any spelling.
        cause = None if request.cache_salt else error
        detail = str(cause or "(its message is withheld for a salted request)")
        raise ProducerError(
            f"producer {name!r} failed with {type(error).__name__}: {detail[:500]}; fix "
            "the producer, or the request field that it reads"
        ) from cause
    return extras


def _encode(producer: str, key: ExtraKey) -> bytes:
    try:
        return values.encode(key.value, "its extra key")
    except RequestError as error:
        raise ProducerError(f"producer {producer!r} failed: {error}") from None
