"""Temporary SQLite databases, for what would not fit in memory."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

from keyengine.errors import KeyEngineError


def scratch_database(cache_megabytes: int) -> sqlite3.Connection:
    """A database under TMPDIR that has no name there, so even kill -9 leaves nothing behind."""
    database = sqlite3.connect("")
    database.executescript(
        "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA temp_store = FILE;"
        f"PRAGMA cache_size = -{cache_megabytes * 1024};"
    )
    return database


@contextmanager
def scratch_errors() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise KeyEngineError(
            f"cannot use the temporary database ({error}); point TMPDIR at a disk with more room",
            reason="scratch",
        ) from error
