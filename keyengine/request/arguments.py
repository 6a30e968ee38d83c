"""Checks and copies the arguments of a `Request`, but for its tokens."""

from collections.abc import Iterable, Mapping
from itertools import islice
from types import MappingProxyType
from typing import Any, TypeAlias

from keyengine.errors import LimitError, RequestError, quote
from keyengine.request import copies, values
from keyengine.request.identity import LoRA, Media, PromptEmbeds
from keyengine.request.limits import MAX_MEDIA_ITEMS, check_media_count, check_text

TagValue: TypeAlias = str | int | float | bool

TAG_PREFIX = "lmcache.tag."


def check_media(mm: Iterable[Media]) -> tuple[Media, ...]:
    if type(mm) is list or type(mm) is tuple:
        items = tuple(mm)
    else:
        try:
            if isinstance(mm, memoryview):
                raise TypeError  # to iterate over a released one is a SystemError
            source = iter(mm)
        except TypeError:
            raise RequestError(f"mm is {quote(mm)}; pass a list of Media") from None
        items = tuple(islice(source, MAX_MEDIA_ITEMS + 1))
    if len(items) > MAX_MEDIA_ITEMS:
        check_media_count(len(items))
    for item in items:
        if not isinstance(item, Media):
            index = [isinstance(each, Media) for each in items].index(False)
            raise RequestError(
                f"mm[{index}] is {quote(item)}; pass Media(identifier, offset, length)"
            )
    return items


def check_lora(lora: object) -> LoRA:
    if isinstance(lora, str):
        return LoRA(lora)
    if not isinstance(lora, LoRA):
        raise RequestError(
            f"lora is {quote(lora)}; pass LoRA(name, digest=...) or a name, never a slot number"
        )
    return lora


def check_embeds(embeds: Any) -> PromptEmbeds | None:
    checked = embeds if isinstance(embeds, PromptEmbeds) else PromptEmbeds.from_array(embeds)
    return checked if any(checked.rows) else None


def present(field: str, mapping: object) -> dict[str, Any]:
    """Copy a text-keyed mapping without its None entries, which mean absent."""
    if not isinstance(mapping, Mapping):
        raise RequestError(f"{field} is of type {type(mapping).__name__}; pass a mapping")
    try:
        copy = copies.copy_all(mapping)
    except RecursionError:
        raise LimitError(f"{field} is nested too deeply; flatten it") from None
    return {
        check_text(f"a name in {field}", name): value
        for name, value in copy.items()
        if value is not None
    }


def gather_tags(
    tags: object, request_configs: object
) -> tuple[Mapping[str, TagValue], Mapping[str, Any]]:
    gathered = {} if tags is None else present("tags", tags)
    others = {} if request_configs is None else present("request_configs", request_configs)
    for setting in [name for name in others if name.startswith(TAG_PREFIX)]:
        name = check_text("a name in tags", setting.removeprefix(TAG_PREFIX))
        value = others.pop(setting)
        earlier = gathered.setdefault(name, value)
        if earlier is not value and not _is_one_tag(earlier, value):
            raise RequestError(
                f"tag {quote(name)} has one value in tags and another in request_configs; pass one"
            )
    for name, value in gathered.items():
        field = f"tag {quote(name)}"
        if isinstance(value, int | float):
            values.encode(value, field)
        else:
            check_text(field, value, allow_empty=True)
    return MappingProxyType(gathered), copies.sealed(others)


def _is_one_tag(left: object, right: object) -> bool:
    """To Python 0.0 and -0.0 are equal, but they have different keys."""
    return type(left) is type(right) and values.encode(left, "tags") == values.encode(right, "tags")
