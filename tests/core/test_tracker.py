"""A tracker against a fresh computation, over long random histories in every mode."""

import copy
import pickle
import random

import pytest

from keyengine import ExtraKey, KeyEngineError, LoRA, Media, PromptEmbeds, Request
from keyengine._util import rope
from keyengine.request import placeholders
from keyengine.schema import reference, segmented, tail
from support import BASE, make_engine

IMAGE = 7
MODES = [
    {},
    {"partial_chunks": True},
    {"partial_chunks": True, "chunk_size": 50, "hash": "xxh3_128", "trusted_clients": True},
    {"lookahead": 3},
    {"separator": [9]},
    {"separator": [9, 9]},
    {"separator": [9, 1], "lookahead": 2},
    {"separator": [9, 9, 9], "hash": "xxh3_128", "trusted_clients": True},
]


class ReadsTokens:
    name, covers = "reads_tokens", ()

    def extra_keys(self, request):
        tokens = request.tokens.tolist()
        if tokens[-3:] == [1, 1, 9]:
            raise ValueError("a refusal that a change can bring, and a cut too")
        return [ExtraKey("on", at, at + 9) for at, token in enumerate(tokens[:60]) if token == 2]


class ReadsMedia:
    name, covers = "reads_media", ()

    def extra_keys(self, request):
        rows = request.prompt_embeds.rows if request.prompt_embeds else ()
        keys = [ExtraKey(item.length, item.offset + 1) for item in request.mm]
        return [*keys, *([ExtraKey("last row", len(rows) - 1)] if rows else [])]


@pytest.fixture(autouse=True)
def _small_strides(monkeypatch):
    """So that short requests cross every boundary that long ones do."""
    monkeypatch.setattr(tail, "CHECKPOINT_TOKENS", 4)
    monkeypatch.setattr(segmented, "CHECKPOINT_TOKENS", 4)
    monkeypatch.setattr(placeholders, "_BLOCK", 2)
    monkeypatch.setattr(rope, "_LONG", 8)


def guard_refuses(tokens, media):
    covered = {at for item in media for at in range(item.offset, item.end)}
    is_stray = any(token == IMAGE and at not in covered for at, token in enumerate(tokens))
    complete = [item for item in media if item.end <= len(tokens)]
    return is_stray or any(IMAGE not in tokens[item.offset : item.end] for item in complete)


def outcome(call):
    try:
        return call()
    except KeyEngineError as error:
        return type(error)


def observed(plan):
    chains = [(chain.spans, chain.texts(), chain.prefix(2).texts()) for chain in plan.reads]
    packed = [getattr(chain, "packed_tokens", None) for chain in plan.reads]
    return chains, packed, len(plan.writes), plan.no_legacy


def random_step(dice, request, vocabulary):
    """A change for a tracker, and the request that it should lead to."""
    tokens = request.tokens.tolist()
    if dice.random() < 0.3:
        cut = max(len(tokens) - dice.choice([0, 1, 2, 5, 30]), 0)
        embeds = request.prompt_embeds and PromptEmbeds(request.prompt_embeds.rows[:cut])
        media = [item for item in request.mm if item.offset < cut]
        changed = request.replace(tokens=tokens[:cut], mm=media, prompt_embeds=embeds)
        return lambda tracker: tracker.truncate(cut), changed
    added = dice.choices(vocabulary, k=dice.choice([0, 1, 1, 3, 12]))
    media = [
        Media(dice.choice("ab"), max(len(tokens) + dice.randint(-15, 8), 0), dice.randint(1, 20))
        for _ in range(dice.choice([0, 0, 0, 0, 1, 2]))
    ]
    changed = request.replace(tokens=tokens + added, mm=[*request.mm, *media])
    return lambda tracker: tracker.extend(added, media), changed


@pytest.mark.parametrize("phase", ["native", "dual", "legacy"])
@pytest.mark.parametrize("mode", MODES, ids=str)
def test_every_history_ends_where_a_fresh_computation_does(mode, phase):
    for seed in range(12):
        dice = random.Random(seed)
        is_guarded = seed % 2 == 1
        plugins = [ReadsTokens(), ReadsMedia()] if seed % 6 < 2 else []
        settings = {"chunk_size": 4, "phase": phase, "legacy": {"vllm": False}} | mode
        engine = make_engine(**settings, plugins=plugins)
        engine = engine.derive(
            legacy={"clean_for": engine.namespace_id}, placeholder_token_ids=[IMAGE] * is_guarded
        )
        request = Request(
            [1, 2, 3] * 3,
            lora=LoRA("l", start=14) if seed % 5 == 4 else None,
            prompt_embeds=PromptEmbeds([None] * 7 + [bytes(32)] * 5) if seed % 4 == 0 else None,
            tags={"t": "x"},
        )
        tracker, handed_out = engine.track(request), []
        for _ in range(70):
            change, changed = random_step(dice, request, [1, 1, 1, 2, 9, 9, IMAGE])
            expected = outcome(lambda: engine.plan(changed))  # noqa: B023
            if is_guarded and not plugins:
                is_refused = guard_refuses(changed.tokens.tolist(), changed.mm)
                assert isinstance(expected, type) == is_refused
            if isinstance(expected, type):
                assert outcome(lambda: change(tracker)) is expected  # noqa: B023
                continue
            change(tracker)
            request = changed
            if dice.random() < 0.6:
                handed_out.append((tracker.plan, observed(expected)))
        assert tracker.request == request
        assert tracker.keys == engine.keys(request)
        for plan, expected in handed_out:
            assert observed(plan) == expected
            assert observed(pickle.loads(pickle.dumps(plan))) == expected


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_resumed_hashing_equals_the_reference(mode):
    tokens = random.Random(0).choices([1, 1, 2, 2, 2, 2, 9], k=300)
    media = [{"identifier": "a", "offset": at, "length": 70} for at in range(0, 300, 25)]
    config = BASE | {"chunk_size": 4} | mode
    tracker = make_engine(**config).track(Request([], mm=[Media(**item) for item in media]))
    for count, token in enumerate(tokens, 1):
        tracker.extend([token])
        if count % 13 == 0:
            expected = reference.keys(config, {"tokens": tokens[:count], "mm": media})
            assert tracker.keys.texts() == [text for _, _, text in expected]


@pytest.mark.parametrize(
    "fork", [copy.copy, copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))]
)
def test_a_copy_of_a_tracker_goes_its_own_way(fork):
    engine = make_engine(chunk_size=2, separator=[9])
    tracker = engine.track(Request([1, 9, 2], cache_salt="s"))
    other = fork(tracker)
    other.extend([3])
    assert tracker.keys == engine.keys(Request([1, 9, 2], cache_salt="s"))
    assert other.keys == engine.keys(Request([1, 9, 2, 3], cache_salt="s"))


def test_a_view_that_a_plugin_keeps_neither_changes_nor_stops_the_tracker():
    class Keeper:
        name, covers, views = "keeper", (), []

        def extra_keys(self, request):
            self.views.append(request.tokens)
            return []

    tracker = make_engine(plugins=[Keeper()]).track(Request([1, 2]))
    tracker.extend([3])
    tracker.truncate(1)
    tracker.extend([4])
    assert [view.tolist() for view in Keeper.views] == [[1, 2], [1, 2, 3], [1], [1, 4]]


def test_the_guard_forgets_the_placeholders_of_tokens_that_were_cut():
    tokens = [1] * 5000
    tokens[2500] = IMAGE
    image = Media("a", 0, 5000)
    tracker = make_engine(placeholder_token_ids=[IMAGE]).track(Request(tokens, [image]))
    tracker.truncate(0)
    tracker.extend([1] * 5000)
    with pytest.raises(KeyEngineError, match="holds no placeholder"):
        tracker.extend([], [image])
