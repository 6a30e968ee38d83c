import hashlib
import json

import pytest

from core.strategies import fast_rows
from core.vector_cases import VECTORS, computed, expand

COMMITTED = json.loads(VECTORS.read_text(encoding="utf-8"))


@pytest.mark.parametrize("case", COMMITTED, ids=lambda case: case["name"])
def test_the_engine_gives_the_committed_keys(case):
    assert fast_rows(case["config"], expand(case["request"])) == list(map(tuple, case["keys"]))


def test_the_reference_gives_the_committed_keys():
    assert list(computed()) == COMMITTED


def test_released_vectors_were_not_regenerated():
    """New cases go at the end. If this fails, stored caches would miss: make a new schema."""
    released = json.dumps([case["keys"] for case in COMMITTED[:36]]).encode()
    assert hashlib.sha256(released).hexdigest()[:32] == "1e298d7516abe873f23fed1b6263134f"
