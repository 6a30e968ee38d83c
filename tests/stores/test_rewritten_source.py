"""LMCache's local disk writes into a file that exists, so a copy can catch parts of two chunks."""

import errno
import fcntl
import shutil

import pytest

from keyengine.stores import open_store

OLD, NEW = "m@1@0@1@half", "copy@1@0@1@half"


@pytest.mark.parametrize("is_rewritten", [True, False])
def test_a_file_that_is_rewritten_during_its_copy_is_not_published(
    tmp_path, monkeypatch, is_rewritten
):
    source = tmp_path / f"{OLD}.pt"
    source.write_bytes(b"judged")
    copy_all = shutil.copyfileobj

    def no_clone(*arguments):
        raise OSError(errno.ENOTSUP, "this file system cannot clone")

    def copy_in_two_parts(reader, writer):
        writer.write(reader.raw.read(3))
        if is_rewritten:
            source.write_bytes(b"another's")
        copy_all(reader, writer)

    monkeypatch.setattr(fcntl, "ioctl", no_clone)
    monkeypatch.setattr(shutil, "copyfileobj", copy_in_two_parts)
    with open_store(tmp_path) as store, store.lock():
        [entry] = store.find([OLD])
        [outcome] = store.copy([(entry, NEW)])
        expected = ("gone", None) if is_rewritten else ("copied", b"judged")
        assert (outcome, store.get(NEW)) == expected
