"""A legacy key leaves identity out, so every use of one needs a reason why it is safe."""

from collections.abc import Iterable, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

from keyengine.config import Config
from keyengine.legacy.lmcache_names import through_file_name
from keyengine.legacy.schema import is_mp_salt
from keyengine.producers.loader import BUILT_IN
from keyengine.producers.mm_hash import is_client_uuid, is_counter_id
from keyengine.request import Request
from keyengine.request.extra_key import EncodedKey
from keyengine.request.identity import Media
from keyengine.request.limits import check_position
from keyengine.request.request import check_request


class LostMedia(NamedTuple):
    position: int
    reason: str


def lost_by_legacy_key(
    config: Config, request: Request, extras: Sequence[EncodedKey]
) -> str | None:
    """The identity of `request` that a legacy key would lose; None if it carries all of it."""
    has_plugin_keys = any(extra.producer not in BUILT_IN for extra in extras)
    lost = lost_besides_media(config, request, request.prompt_embeds is not None, has_plugin_keys)
    media = None if lost else lost_media(request, config.legacy.schema)
    return lost if media is None else media.reason


def lost_besides_media(
    config: Config, request: Request, has_embeds: bool, has_plugin_keys: bool
) -> str | None:
    """Of `request` it reads only what stays as the request grows or is cut back."""
    is_mp = config.legacy.path == "mp"
    salt = request.cache_salt
    if request.lora is not None:
        return "lora"
    if has_embeds:
        return "prompt_embeds"
    if has_plugin_keys or any("." in field for field in request.identity_fields()):
        return "plugin"
    if config.lookahead:
        return "lookahead"
    if salt is not None and not (is_mp and is_mp_salt(salt) and through_file_name(salt) == salt):
        return "cache_salt"
    if request.tags and (is_mp or not _tags_read_back(request)):
        return "tags"
    return "separator" if config.separator and is_mp else None


def lost_media(request: Request, schema: int) -> LostMedia | None:
    """The first token from which substitution does not carry the media in full, and why not."""
    by_offset = sorted(check_request(request).mm, key=lambda item: item.offset)
    return first_lost(by_offset, check_position("schema", schema))


def first_lost(by_offset: Iterable[Media], schema: int) -> LostMedia | None:
    for item, following in pairwise(chain(by_offset, [None])):
        assert item is not None
        if schema == 0:
            return LostMedia(item.offset, "media_16_bit")
        # Substitution forgets the span's tokens and length, which only a content id determines.
        seen = item.legacy_identifier or item.identifier
        is_chosen = any(
            is_client_uuid(id_) or is_counter_id(id_) for id_ in (seen, item.identifier)
        )
        if is_chosen or not seen.endswith(item.identifier):
            return LostMedia(item.offset, "media_uuid")
        if following is not None and following.offset < item.end:
            return LostMedia(item.offset, "overlapping_media")
    return None


def _tags_read_back(request: Request) -> bool:
    # LMCache prints values, so 1 and "1" would share an entry. It does not escape its delimiters.
    return all(
        isinstance(part, str) and not {"@", "%"} & set(part) and through_file_name(part) == part
        for pair in request.tags.items()
        for part in pair
    )
