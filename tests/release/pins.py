"""What each pinned release gave, as `record.py` wrote it to tests/data/release-COMMIT/PART.json."""

import json

import pytest

from support import ROOT

DATA = ROOT / "tests/data"


def path_of(commit, part):
    return DATA / f"release-{commit}" / f"{part}.json"


def each_pin(part):
    """Runs a test with the `name` and the `released` value of each entry of each release."""
    paths = sorted(DATA.glob(f"release-*/{part}.json"))
    assert paths, f"no release has a pin of {part}"
    entries = [
        pytest.param(name, released, id=f"{path.parent.name}:{name}")
        for path in paths
        for name, released in json.loads(path.read_text()).items()
    ]
    return pytest.mark.parametrize(("name", "released"), entries)
