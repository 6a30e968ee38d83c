"""How entries are named as files, as LMCache's fs, MP fs and local disk backends name them."""

import re

from keyengine.legacy.lmcache_names import is_mp_name, through_file_name
from keyengine.targets import StoredName, read_name
from keyengine.targets.reading import tags_of

FS = ".data"
LOCAL_DISK = ".pt"
_MP_RANK = re.compile(r"\A([^@]+)@0x(?=[0-9a-f]{8}@)")


def file_name(name: str, form: str) -> str:
    if form == FS:
        marked = name.replace("@", "@0x", 1) if is_mp_name(name) else name
        return marked.replace("/", "-SEP-") + form
    if form == LOCAL_DISK:
        return name.replace("/", "-") + form
    return name.replace("/", "-SEP-")


def flattened_in_files(text: str) -> dict[str, str]:
    return {FS: through_file_name(text), LOCAL_DISK: text.replace("/", "-")}


def forms_of(name: str) -> tuple[str, ...]:
    """The suffixes under which `name` may be stored, the usual one first."""
    if "@" not in name:
        return ("",)
    # Local disk spells the tags "a/b" and "a-b" alike, so either could be the other's entry.
    tags = tags_of(name)
    return (FS,) if "/" in tags or "-" in tags else (FS, LOCAL_DISK)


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
