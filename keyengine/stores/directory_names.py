"""How entries are named as files, as LMCache's fs, MP fs and local disk backends name them."""

import re

from keyengine.legacy.lmcache_names import is_mp_name
from keyengine.targets import StoredName, read_name

FS = ".data"
LOCAL_DISK = ".pt"
_MP_RANK = re.compile(r"\A([^@]+)@0x(?=[0-9a-f]{8}@)")
_AFTER_THE_DTYPE = re.compile(r"(?:[^@]*@){5}(.*)", re.DOTALL)


def file_name(name: str, form: str) -> str:
    if form == LOCAL_DISK:
        return name.replace("/", "-") + form
    if form == FS:
        marked = name.replace("@", "@0x", 1) if is_mp_name(name) else name
        return marked.replace("/", "-SEP-") + form
    return name.replace("/", "-SEP-")


def forms_of(name: str) -> tuple[str, ...]:
    """The suffixes under which `name` may be stored, the usual one first."""
    if "@" not in name:
        return ("",)
    # Local disk spells the tags "a/b" and "a-b" alike, so either could be the other's entry.
    return (FS,) if {"/", "-"} & set(_tags_of(name)) else (FS, LOCAL_DISK)


def _tags_of(name: str) -> str:
    """What follows MODEL@WORLD@RANK@HASH@DTYPE@, if the name has tags."""
    match = _AFTER_THE_DTYPE.match(name) if "%" in name else None
    return match[1] if match else ""


def recognise_file(file: str) -> tuple[str, str, StoredName | None]:
    """The name and form of the entry in `file`, and what its name says if it is recognised."""
    if "@" not in file:
        return file, "", read_name(file)
    stem, dot, suffix = file.rpartition(".")
    form = dot + suffix
    marks = 0
    if form == FS:
        if "@0x" in stem:
            stem, marks = _MP_RANK.subn(r"\1@", stem)
        stem = stem.replace("-SEP-", "/")
    known = read_name(stem) if form in (FS, LOCAL_DISK) and "/" not in file else None
    if known is None or (known.spelling == "lmcache-mp") != bool(marks):
        return file, "", None
    return stem, form, known
