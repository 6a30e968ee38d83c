"""A directory links many files at a time."""

import errno
import os

import pytest

from keyengine import StoreError
from keyengine.stores import open_store

FILES = 300  # more than are open at once


def source(number):
    return f"m@1@0@{number + 1:x}@half"


def target(number):
    return f"copy@1@0@{number + 1:x}@half"


def open_files():
    return sorted(os.listdir("/proc/self/fd"))


@pytest.fixture
def store(tmp_path):
    for number in range(FILES):
        form = ".pt" if number % 50 == 0 else ".data"
        (tmp_path / (source(number) + form)).write_text(f"kv {number}")
    with open_store(tmp_path) as opened, opened.lock():
        yield opened


@pytest.fixture
def moves(store):
    entries = store.find([source(number) for number in range(FILES)])
    return [(entry, target(number)) for number, entry in enumerate(entries)]


def test_each_move_of_a_long_page_gets_its_own_outcome(store, moves, tmp_path):
    expected = ["copied"] * FILES
    for number in (3, 127, 128):
        (tmp_path / f"{source(number)}.data").unlink()
        expected[number] = "gone"
    for number, form in [(129, ".data"), (150, ".pt")]:
        (tmp_path / (target(number) + form)).write_text(f"kv {number}")
        expected[number] = "exists"
    before = open_files()

    assert store.copy(moves) == expected
    assert open_files() == before
    for number, outcome in enumerate(expected):
        assert store.get(target(number)) == (None if outcome == "gone" else b"kv %d" % number)


def test_a_full_disk_leaves_no_file_open_and_no_turn_taken(store, moves, monkeypatch):
    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = open_files()
    with monkeypatch.context() as patch, pytest.raises(StoreError, match="No space"):
        patch.setattr(os, "link", full)
        store.copy(moves)
    assert open_files() == before
    assert store.copy(moves) == ["copied"] * FILES


def test_a_listing_longer_than_its_sorted_window_has_each_file_once(store, monkeypatch):
    monkeypatch.setattr("keyengine.stores.directory._SORTED_AT_ONCE", 7)
    assert sorted(entry.name for entry, _ in store.scan()) == sorted(map(source, range(FILES)))
