"""A fixture for the tests that hold how often a thing is done."""

from collections import Counter

import pytest


@pytest.fixture
def count(monkeypatch):
    """`count(holder, name)` gives a counter of the calls from then on."""
    calls = Counter()

    def start_counting(holder, name):
        original = getattr(holder, name)
        monkeypatch.setattr(
            holder, name, lambda *args, **more: calls.update([name]) or original(*args, **more)
        )
        return calls

    return start_counting
