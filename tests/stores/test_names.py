"""Stored names are a released format. If one of these changes, stored caches miss."""

import pytest

from keyengine import Request
from keyengine.stores import read_name
from support import make_engine

NAMES = {
    "native": (
        "ke2.c73f818835283a64.8b483eec2f72cb1102c26da5.d2eaf3cfd47f5384.2-1-_-1"
        "0.675e962f749ede2f68e58237513a8e9b6974bfbe91cc1db50fb4e0e4da83eedd"
    ),
    "lmcache-inprocess": (
        "ke2.c73f818835283a64.8b483eec2f72cb1102c26da5.d2eaf3cfd47f5384.10@2@1@"
        "675e962f749ede2f68e58237513a8e9b6974bfbe91cc1db50fb4e0e4da83eedd@bfloat16"
    ),
    "lmcache-mp": (
        "ke2.c73f818835283a64._.d2eaf3cfd47f5384@02010201@a@b192d69fea11084b5a8"
        "5d14c9bc66462191c964c1aa654c99996e565548a1a58@8b483eec2f72cb1102c26da5"
    ),
}


@pytest.mark.parametrize("target", NAMES)
def test_the_spelling_of_each_target(target):
    settings = {"chunk_size": 12, "world_size": 2, "worker_id": 1, "layout": {"order": "NHD"}}
    engine = make_engine(**settings, target=target)
    keys = engine.keys(Request(range(24), cache_salt="acme")).for_shard(group=10)
    assert engine.stored_names(keys)[1] == NAMES[target]


@pytest.mark.parametrize("target", NAMES)
def test_a_name_reads_back_with_its_group(target):
    scope = read_name(NAMES[target]).scope
    assert (scope.group, scope.worker_id, scope.world_size) == (10, 1, 2)
