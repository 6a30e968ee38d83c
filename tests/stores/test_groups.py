"""KV groups that keep a window or a state need only a hit's last chunks."""

import random

import pytest

from keyengine import ConfigError, Request
from keyengine.stores import Hit, lookup, open_store
from keyengine.wire import MismatchError
from support import make_engine
from wire.kit import Joined, unpack

REQUEST = Request(range(389))
HYBRID = make_engine(chunk_size=128, kv_groups=2, kv_group_keeps=["state", "all"])
UNDESCRIBED = HYBRID.derive(kv_group_keeps=[])


@pytest.fixture
def store(tmp_path):
    """As an engine leaves it after one step over the whole prompt: one state, at the end."""
    store = open_store(tmp_path)
    keys = HYBRID.keys(REQUEST)
    for key in [keys[2], *keys.for_shard(group=1)]:
        store.put(str(key), b"kv")
    return store


def test_a_state_is_needed_only_where_the_hit_ends(store):
    assert lookup(HYBRID, store, [HYBRID.keys(REQUEST)]) == Hit(384, 3, 2)
    assert lookup(HYBRID, store, [HYBRID.keys(Request(range(300)))]) == Hit()
    assert lookup(UNDESCRIBED, store, [UNDESCRIBED.keys(REQUEST)]) == Hit()


@pytest.mark.parametrize("seed", range(60))
def test_a_hit_is_the_longest_prefix_whose_tokens_every_shard_could_load(tmp_path, seed):
    rng = random.Random(seed)
    keeps = rng.choices(["all", "state", 1, 4, 5, 9], k=rng.randint(1, 3))
    ranks = rng.randint(1, 2)
    engine = make_engine(chunk_size=4, world_size=ranks, kv_groups=len(keeps), kv_group_keeps=keeps)
    keys = engine.keys(Request(range(24)))
    store = open_store(tmp_path)
    shards = [(rank, group) for rank in range(ranks) for group in range(len(keeps))]
    held = {(chunk, *shard) for chunk in range(6) for shard in shards if rng.random() < 0.85}
    for chunk, rank, group in held:
        store.put(str(keys[chunk].for_shard(worker_id=rank, group=group)), b"kv")

    def can_load(end, rank, group):
        reach = {"all": end, "state": 1}.get(keeps[group], keeps[group])
        return all((token // 4, rank, group) in held for token in range(max(end - reach, 0), end))

    ends = [end for end in range(0, 25, 4) if all(can_load(end, *shard) for shard in shards)]
    assert lookup(engine, store, [keys]).tokens == max(ends)


def test_a_description_changes_no_name():
    names = [
        each.stored_names(each.keys(REQUEST), all_shards=True) for each in (HYBRID, UNDESCRIBED)
    ]
    assert names[0] == names[1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kv_group_keeps": ["all"]}, "describes 1 groups, and kv_groups is 2"),
        ({"kv_group_keeps": ["all", 0]}, "kv_group_keeps"),
        ({"kv_group_keeps": ["all", "window"]}, "kv_group_keeps"),
        ({"partial_chunks": True}, "needs whole chunks"),
    ],
)
def test_a_wrong_description_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        HYBRID.derive(**settings)


@pytest.mark.parametrize("client", [HYBRID, UNDESCRIBED])
def test_the_service_answers_by_its_description(store, client):
    pair = Joined(client, HYBRID, store)
    assert pair.lookup(REQUEST).tokens == pair.lookup(client.keys(REQUEST)).tokens == 384
    assert bool(pair.hello().settings.more) == (client is HYBRID)


def test_a_client_that_describes_no_group_neither_sends_nor_gets_a_new_field(store):
    pair = Joined(UNDESCRIBED, HYBRID, store)
    call = pair.caller.hello()
    assert "more" not in unpack(call.frames[1])["settings"]
    assert "more" not in unpack(pair.handle(call.frames)[1])["settings"]


def test_a_setting_of_a_later_release_is_a_mismatch(store):
    pair = Joined(HYBRID, HYBRID, store)
    reply = pair.edited(
        pair.caller.lookup(REQUEST), lambda _, body: body["settings"]["more"].update({"new\n": 1})
    )
    assert reply["kind"] == "mismatch"
    assert "new\\n is 1 on the client and unset on the server" in reply["message"]
    with pytest.raises(MismatchError, match="kv_group_keeps"):
        Joined(HYBRID, UNDESCRIBED, store).lookup(REQUEST)
