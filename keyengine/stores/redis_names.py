"""How entries are laid out as Redis keys."""

from keyengine.legacy.lmcache_names import is_mp_name
from keyengine.targets import StoredName, read_name

RECORDS = "keyengine:records"
_PAIR = "pair"
_HEADER = "metadata"
_BODY = "kv_bytes"
_USUAL_HEADERS = (f"@bfloat16{_HEADER}", f"@half{_HEADER}")
_RAW_HEADER = _HEADER.encode()
_RAW_BODY = _BODY.encode()


def values_of(key: bytes, form: str) -> tuple[bytes, ...]:
    return (key + _RAW_HEADER, key + _RAW_BODY) if form == _PAIR else (key,)


def usual_form(name: str) -> str:
    """LMCache's Redis connector keeps a pair. Its RESP and Valkey connectors keep one value."""
    return _PAIR if "@" in name and not is_mp_name(name) else ""


def without_part(key: str) -> str:
    """The name of the pair that `key` is half of; else `key` itself."""
    name = key.removesuffix(_HEADER) if key.endswith(_HEADER) else key.removesuffix(_BODY)
    return name if usual_form(name) else key


def recognise_key(key: str) -> tuple[str, str, StoredName | None] | None:
    """The name and form of the entry that `key` stands for; None if another key stands for it."""
    if key.endswith(_USUAL_HEADERS) and key.count("@") == 4 and not is_mp_name(key):
        return None  # nearly half of all keys, so they are not parsed
    if key.endswith((_BODY, _HEADER)):
        name = key[: -len(_BODY)]  # the two endings have one length
        known = read_name(name)
        if known is not None and known.spelling == "lmcache-inprocess":
            return (name, _PAIR, known) if key.endswith(_BODY) else None
    return None if key == RECORDS else (key, "", read_name(key))
