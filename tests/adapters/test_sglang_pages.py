"""The table between SGLang's page hashes and our keys, which needs no SGLang."""

from types import SimpleNamespace

import pytest

from keyengine import Request
from keyengine.adapters.sglang.storage import KeyedStorage, PageNames
from support import make_engine

KEYS = make_engine(chunk_size=1).keys(Request([1, 2, 3]))


def test_the_page_that_was_noted_longest_ago_is_forgotten_and_not_written():
    pages, written = PageNames(capacity=2), []
    storage = KeyedStorage(SimpleNamespace(batch_set=lambda names, _: written.extend(names)), pages)
    pages.note(zip("abac", [KEYS[0], KEYS[1], KEYS[0], KEYS[2]], strict=True))
    assert storage.batch_set(["a", "b"], None) is False
    storage.batch_set(["a", "c"], None)
    assert written == [str(KEYS[0]), str(KEYS[2])]


def test_a_call_that_is_not_renamed_does_not_reach_the_backend():
    storage = KeyedStorage(SimpleNamespace(batch_set_v3=print, close=print), PageNames(1))
    assert storage.close is print
    with pytest.raises(AttributeError, match="batch_set_v3"):
        _ = storage.batch_set_v3
