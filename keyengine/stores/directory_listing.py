"""Lists a folder of millions of files, and says what each is."""

import os
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from keyengine.stores.directory_names import recognise_file
from keyengine.stores.files import FileFacts, facts_of, usual_facts
from keyengine.stores.reader import Entry
from keyengine.targets import StoredName

OWN_FOLDER = ".keyengine"
_SORTED_BYTES = 64 << 20
_INODES_A_RUN = 256
_BYTES_OF_AN_EMPTY_RUN = 200

Found: TypeAlias = tuple[Entry, StoredName | None]


def in_inode_order(items: Iterable[os.DirEntry[str]]) -> Iterator[list[str]]:
    """The names, in runs of near inodes, which are read and written faster together.

    A folder lists in hash order. A run is held as one text, in less memory than a list.
    """
    runs: defaultdict[int, bytearray] = defaultdict(bytearray)
    held = 0
    for item in items:
        name = f"/{item.name}".encode(errors="surrogatepass")
        run = runs[item.inode() // _INODES_A_RUN]
        held += len(name) if run else len(name) + _BYTES_OF_AN_EMPTY_RUN
        run += name
        if held >= _SORTED_BYTES:
            yield from _drain(runs)
            held = 0
    yield from _drain(runs)


def _drain(runs: dict[int, bytearray]) -> Iterator[list[str]]:
    for number in sorted(runs):
        yield runs.pop(number).decode(errors="surrogatepass").split("/")[1:]


def describe_files(folder: int, files: list[str]) -> list[Found]:
    """Those that are still there."""
    found = [
        _regular(file, facts) if facts else _any_kind(folder, file)
        for file, facts in zip(files, usual_facts(folder, files), strict=True)
    ]
    return list(filter(None, found))


def _regular(file: str, facts: FileFacts) -> Found:
    name, form, known = recognise_file(file)
    entry = tuple.__new__(Entry, (name, form, *facts))  # quicker than the class's own
    return entry, known if entry.size else None


def _any_kind(folder: int, file: str) -> Found | None:
    try:
        info = os.lstat(file, dir_fd=folder)
    except FileNotFoundError:
        return None
    if stat.S_ISREG(info.st_mode):
        return _regular(file, facts_of(info))
    return None if file == OWN_FOLDER else (Entry(file, "", 0), None)
