"""A directory lists and links many files at a time, in C and in Python alike."""

import errno
import fcntl
import os

import pytest

from keyengine import StoreError, kernel
from keyengine.stores import Entry, files, open_store
from support import skip_unless

FILES = 300  # more than are open at once


def source(number):
    return f"m@1@0@{number + 1:x}@half"


def target(number):
    return f"copy@1@0@{number + 1:x}@half"


def open_files():
    return sorted(os.listdir("/proc/self/fd"))


@pytest.fixture(autouse=True, params=["C", "Python"])
def in_c(request, monkeypatch):
    skip_unless(kernel.native or request.param == "Python", "the C extension is not built")
    monkeypatch.setattr(files, "PACKS_IN_C", request.param == "C")
    return request.param == "C"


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
        patch.setattr(files, "PACKS_IN_C", False)  # it reports no error, and calls no os.link
        patch.setattr(os, "link", full)
        store.copy(moves)
    assert open_files() == before
    assert store.copy(moves) == ["copied"] * FILES


def test_a_failed_link_leaves_no_file_open_and_no_turn_taken(store, moves, tmp_path):
    first, _ = moves[1]
    before = open_files()
    with pytest.raises(StoreError, match="too long"):
        store.copy([*moves[:130], (first, "x" * 300 + target(1))])
    assert open_files() == before
    turn = os.open(tmp_path / ".keyengine", os.O_RDONLY)
    fcntl.flock(turn, fcntl.LOCK_EX | fcntl.LOCK_NB)
    os.close(turn)
    assert store.copy(moves) == ["exists"] * 130 + ["copied"] * (FILES - 130)


def test_only_the_version_that_was_found_is_linked(store, moves, tmp_path):
    longer, touched, emptied, kept = (tmp_path / f"{source(n)}.data" for n in range(1, 5))
    times = longer.stat().st_atime_ns, longer.stat().st_mtime_ns
    longer.write_text("another's kv")
    os.utime(longer, ns=times)
    os.utime(touched, ns=(0, touched.stat().st_mtime_ns + 1))
    emptied.write_text("")
    page = [*moves[1:5], (moves[5][0]._replace(version=None), target(5))]
    page[2] = (moves[3][0]._replace(version=files.version_of(emptied.stat())), target(3))

    assert store.copy(page) == ["gone", "gone", "gone", "copied", "gone"]
    [made] = tmp_path.glob("copy*")
    assert made.samefile(kept)


def test_a_file_that_is_written_in_place_is_never_linked(store, moves, tmp_path):
    assert store.copy(moves[:1]) == ["copied"]
    assert not (tmp_path / f"{target(0)}.pt").samefile(tmp_path / f"{source(0)}.pt")


def test_the_usual_file_needs_no_call_from_python(store, moves, monkeypatch, in_c):
    calls = []
    link = os.link
    monkeypatch.setattr(os, "link", lambda *names, **at: calls.append(link(*names, **at)))
    assert store.copy(moves[1:50]) == ["copied"] * 49
    assert len(calls) == (0 if in_c else 49)


def test_a_name_with_a_nul_is_not_cut_short(store, moves, tmp_path):
    entry, _ = moves[1]
    with pytest.raises(StoreError, match="no valid file name"):
        store.copy([(entry, "short\0" + target(1))])
    assert not (tmp_path / "short").exists()


@pytest.mark.parametrize("nanoseconds", [-1_500_000_000, 0, 1, 1_700_000_000_999_999_999])
@pytest.mark.parametrize("model", ["m", "modèle", "\udcff"])
def test_a_scan_gives_what_find_gives_and_that_is_linked(tmp_path, model, nanoseconds):
    name = f"{model}@1@0@1@half"
    (tmp_path / f"{name}.data").write_text("kv")
    os.utime(tmp_path / f"{name}.data", ns=(0, nanoseconds))
    with open_store(tmp_path) as store, store.lock():
        [(entry, _)] = store.scan()
        assert [entry] == store.find([name])
        assert store.copy([(entry, target(0))]) == ["copied"]
    assert (tmp_path / f"{target(0)}.data").samefile(tmp_path / f"{name}.data")


def test_what_is_no_regular_file_is_no_entry(store, tmp_path):
    names = [f"{source(number)}.data" for number in range(FILES, FILES + 4)]
    link, folder, pipe, _ = (tmp_path / name for name in names)
    link.symlink_to(f"{source(1)}.data")
    folder.mkdir()
    os.mkfifo(pipe)
    assert store.describe(names) == [(Entry(name, "", 0), None) for name in names[:3]]


def test_a_listing_longer_than_its_sorted_window_has_each_file_once(store, monkeypatch):
    monkeypatch.setattr("keyengine.stores.directory_listing._SORTED_BYTES", 1000)
    assert sorted(entry.name for entry, _ in store.scan()) == sorted(map(source, range(FILES)))
