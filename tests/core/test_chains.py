"""Both kinds of chain behave alike, and one policy says which of them a phase uses."""

import pytest

from keyengine import KeyChain, Media, Request, RequestError
from keyengine.legacy.phases import PhasePolicy
from support import make_engine

REQUEST = Request(list(range(30)), mm=[Media("content:ab", 9, 4)])
LEGACY = {"vllm": False}
SHAPES = [{}, {"partial_chunks": True}, {"separator": [20]}]


@pytest.fixture(params=["keys", "legacy_keys"])
def chain_of(request):
    return lambda engine: getattr(engine, request.param)(REQUEST)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("target", ["native", "lmcache-inprocess"])
def test_a_prefix_is_the_first_keys_and_has_their_names(chain_of, shape, target):
    engine = make_engine(chunk_size=8, world_size=2, legacy=LEGACY, target=target, **shape)
    chain = chain_of(engine)
    assert len(chain) > 1
    for count in range(len(chain) + 2):
        prefix = chain.prefix(count)
        assert (prefix.schema, prefix.spans) == (chain.schema, chain.spans[:count])
        assert prefix.texts() == chain.texts()[:count]
        names = engine.stored_names(prefix, all_shards=True)
        assert names == engine.stored_names(chain, all_shards=True)[: 2 * count]


@pytest.mark.parametrize("count", [-1, 1.0, None])
def test_a_count_that_is_none_is_refused(chain_of, count):
    with pytest.raises(RequestError, match="count of keys"):
        chain_of(make_engine(legacy=LEGACY)).prefix(count)


def test_both_kinds_have_every_member_of_the_protocol(chain_of):
    chain = chain_of(make_engine(legacy=LEGACY))
    members = [name for name in vars(KeyChain) if not name.startswith("_")]
    assert members and [name for name in members if not hasattr(chain, name)] == []


def test_an_engine_s_scope_is_that_of_its_unsalted_keys():
    engine = make_engine(world_size=2, worker_id=1, layout={"order": "NHD"})
    assert engine.scope == engine.keys(REQUEST).scope
    assert engine.scope != engine.keys(REQUEST.replace(cache_salt="acme")).scope


@pytest.mark.parametrize(
    ("phase", "is_clean", "write_legacy", "reads", "writes"),
    [
        ("native", True, False, (2,), (2,)),
        ("dual", False, True, (2,), (2,)),
        ("dual", True, False, (2, 1), (2,)),
        ("dual", True, True, (2, 1), (2, 1)),
        ("legacy", False, False, (1,), (1,)),
    ],
)
def test_the_policy_says_what_a_plan_holds(phase, is_clean, write_legacy, reads, writes):
    legacy = LEGACY | {"clean_for": make_engine().namespace_id if is_clean else None}
    engine = make_engine(phase=phase, write_legacy=write_legacy, legacy=legacy)
    policy = PhasePolicy.of(engine)
    plan = engine.plan(REQUEST)
    assert policy.reads == tuple(chain.schema for chain in plan.reads) == reads
    assert tuple(chain.schema for chain in plan.writes) == writes
    assert policy.writes_legacy == (1 in writes)
