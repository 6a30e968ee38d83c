"""Runs an engine's producers on a request, and refuses identity that none of them covers."""

from collections.abc import Sequence

from keyengine.errors import IdentityError, ProducerError, RequestError, quote
from keyengine.producers.base import Producer
from keyengine.producers.placeholder_substitution import PlaceholderSubstitution
from keyengine.request import IDENTITY_FIELDS, Request, values
from keyengine.request.extra_key import EncodedKey, ExtraKey


class ProducerRunner:
    def __init__(self, producers: Sequence[Producer]) -> None:
        self.producers = tuple(producers)
        self._calls = [(producer.name, producer.extra_keys) for producer in producers]
        self._covered = frozenset(field for producer in producers for field in producer.covers)
        self.substitutes = any(isinstance(each, PlaceholderSubstitution) for each in producers)

    def check_covered(self, request: Request, *, legacy_only: bool = False) -> None:
        for field in request.identity_fields():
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

    def extras(self, request: Request) -> list[EncodedKey]:
        extras = []
        for name, extra_keys in self._calls:
            try:
                for key in extra_keys(request):
                    if not isinstance(key, ExtraKey):
                        raise TypeError(f"it gave a {type(key).__name__} where an ExtraKey belongs")
                    extras.append(EncodedKey(name, _encode(name, key), key.start, key.end))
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
