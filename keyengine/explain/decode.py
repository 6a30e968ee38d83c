"""What a key's text says."""

import os
from typing import Any

from keyengine.errors import KeyFormatError
from keyengine.key import ABSENT, SCHEMA, CacheEngineKey
from keyengine.legacy.lmcache_names import LMCacheScope
from keyengine.stores.directory_names import recognise_file
from keyengine.stores.redis_names import without_part
from keyengine.targets import StoredName, read_name


def describe_key(text: str) -> dict[str, Any]:
    """The parts of a key, ours or LMCache's, given as a key string, a file name or a Redis key.

    The salt in an MP name is given as its tenant handle.
    """
    name = _read(text.strip())
    scope = name.scope
    parts: dict[str, Any] = {"schema": SCHEMA if name.schema == SCHEMA else "0 or 1"}
    parts["spelling"] = name.spelling
    parts["namespace" if name.schema == SCHEMA else "model"] = name.namespace
    parts["tenant"] = name.tenant
    if not isinstance(scope, LMCacheScope):
        parts["layout"] = scope.layout
    elif name.schema == SCHEMA:
        layout = scope.model.rpartition("@")[2].split(".")[3]
        parts["layout"] = None if layout == ABSENT else layout
    parts |= {part: getattr(scope, part) for part in ("world_size", "worker_id", "layer", "group")}
    if isinstance(scope, LMCacheScope) and not scope.is_mp:
        parts |= {"dtype": scope.dtype, "tags": scope.suffix[1:] or None}
    parts["hash"] = name.hash.hex() if isinstance(name.hash, bytes) else f"{name.hash:x}"
    return parts


def _read(text: str) -> StoredName:
    file = os.path.basename(text)
    # A file name goes first, or its suffix would be read as the end of a salt or a tag.
    found = recognise_file(text)[2] or recognise_file(file)[2]
    if name := found or read_name(without_part(text)):
        return name
    if "@" not in text:
        CacheEngineKey.parse(text)  # raises, and says what is wrong with it
    raise KeyFormatError(
        "the text is not an LMCache key of a known schema; expected MODEL@WORLD@RANK@HASH@DTYPE "
        "or MODEL@RANK@GROUP@HASH"
    )
