"""The requests of a program that calls LMCache's SDK."""

from collections.abc import Collection, Mapping
from typing import Any

from keyengine.adapters.common.census import Census, Kind
from keyengine.errors import RequestError
from keyengine.request import Request
from keyengine.request.identity import LoRA, Media


def to_request(engine_request: Any) -> Request:
    """The request for token ids, or for a mapping of `tokens` and the arguments of `Request`.

    Media and the LoRA may be mappings too, as in a request log.
    """
    return read_request(engine_request, ())


def read_request(engine_request: Any, waived: Collection[str]) -> Request:
    if isinstance(engine_request, Request):
        return engine_request
    if not isinstance(engine_request, Mapping):
        return Request(engine_request)
    fields = _identity_fields(engine_request, waived)
    if fields.get("tokens") is None or not all(isinstance(name, str) for name in fields):
        raise RequestError("the request has no 'tokens', or a field whose name is not text")
    if isinstance(fields.get("mm"), list | tuple):
        fields["mm"] = [_built(Media, item) for item in fields["mm"]]
    return Request(**fields | {"lora": _built(LoRA, fields.get("lora"))})


def _identity_fields(given: Mapping[str, Any], waived: Collection[str]) -> dict[str, Any]:
    """An unlisted field is left for `Request` to refuse, which can tell what was meant."""
    census = Census.of("sdk")
    listed = {name for name in given if census.group(Kind.REQUEST, name)}
    census.check_request(Kind.REQUEST, sorted(listed), waived)
    dropped = {"request_id", *(name for name in waived if name not in listed)}
    return {name: value for name, value in given.items() if name not in dropped}


def _built(kind: type[Media | LoRA], value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    try:
        return kind(**{name: part for name, part in value.items() if part is not None})
    except TypeError as error:
        known = ", ".join(kind.__struct_fields__)
        raise RequestError(f"{kind.__name__} takes the fields {known}: {error}") from None
