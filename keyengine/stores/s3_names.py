"""How entries are named as objects, as LMCache's two S3 back ends name them."""

from keyengine.legacy.lmcache_names import is_mp_name
from keyengine.targets import StoredName, read_name
from keyengine.targets.reading import tags_of

FLAT = "flat"  # the in-process connector's form: "/" is spelled "_"
OWN_PREFIX = ".keyengine/"
_LONGEST_KEY = 1024


def form_of(name: str) -> str:
    return FLAT if "@" in name and not is_mp_name(name) else ""


def object_key(name: str, form: str) -> str:
    return name.replace("/", "_") if form == FLAT else name


def can_be_a_key(key: str) -> bool:
    try:
        return 0 < len(key.encode()) <= _LONGEST_KEY and "\0" not in key
    except UnicodeEncodeError:
        return False


def has_a_lookalike(name: str) -> bool:
    """The tags "a/b" and "a_b" share an object, so it could be either one's entry."""
    return form_of(name) == FLAT and "_" in object_key(tags_of(name), FLAT)


def recognise_object(key: str) -> tuple[str, StoredName | None]:
    """The form of the entry in an object, and what its name says if it is recognised."""
    known = read_name(key)
    if known is None or known.spelling != "lmcache-inprocess":
        return "", known
    return ("", None) if "/" in key else (FLAT, known)
