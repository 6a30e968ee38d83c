import pickle
import shutil
import subprocess
import sys
import traceback

import numpy
import pytest

from keyengine import (
    ConfigError,
    ExtraKey,
    IdentityError,
    LoRA,
    Media,
    ProducerError,
    Request,
    tenant_handle,
)
from keyengine.request import values
from support import (
    BASE,
    ROOT,
    json_lines,
    make_engine,
    run_cli,
    shared_chunks,
    write_config,
    write_log,
)

P = list(range(1024))


class Plugin:
    name, covers = "plugin", ("extra.x",)

    def __init__(self, produce=lambda request: [], **attributes):
        self.extra_keys = produce
        vars(self).update(attributes)


class AfterMarker:
    """Reads the tokens, as an adapter that is activated by a sequence would."""

    name, covers = "after_marker", ()

    def extra_keys(self, request):
        tokens = request.tokens.tolist()
        return [ExtraKey("on", start=tokens.index(99))] if 99 in tokens else []


@pytest.mark.parametrize(
    ("field", "identity"),
    [
        ("mm", {"mm": [Media("a", 0, 1)]}),
        ("lora", {"lora": "a"}),
        ("cache_salt", {"cache_salt": "a"}),
        ("prompt_embeds", {"prompt_embeds": numpy.ones((1, 1))}),
        ("tags", {"request_configs": {"lmcache.tag.a": "b"}}),
        ("extra.x", {"extra": {"x": 0}}),
        ("request_configs.x", {"request_configs": {"x": ""}}),
    ],
)
def test_uncovered_identity_is_refused(field, identity):
    engine = make_engine(producers=[])
    for call in (engine.keys, engine.track, engine.plan):
        with pytest.raises(IdentityError, match=f"'{field}', which no configured producer covers"):
            call(Request(P, **identity))


def test_absent_identity_needs_no_producer():
    empty = Request(P, mm=[], cache_salt="", tags={}, extra={"x": None})
    assert make_engine(producers=[]).keys(empty) == make_engine().keys(Request(P))


@pytest.mark.parametrize(
    ("produce", "message"),
    [
        (lambda request: 1 / 0, "ZeroDivisionError"),
        (lambda request: (int(text) for text in ["x"]), "ValueError"),
        (lambda request: None, "not iterable"),
        (lambda request: [("x", 0, 1)], "gave a tuple"),
        (lambda request: [ExtraKey({1, 2})], "value of type set"),
    ],
)
def test_a_failing_producer_is_named(produce, message):
    with pytest.raises(ProducerError, match=f"'plugin'.*{message}"):
        make_engine(plugins=[Plugin(produce)]).keys(Request(P))


def test_a_failing_producer_s_traceback_shows_no_salt():
    engine = make_engine(plugins=[Plugin(lambda request: [{}[request.cache_salt]])])
    request = Request(P, cache_salt="top\\secret")
    with pytest.raises(ProducerError, match="KeyError") as refusal:
        engine.keys(request)
    assert "secret" not in "".join(traceback.format_exception(refusal.value))


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"name": "lora"}, "built-in name"),
        ({"name": "a b"}, "needs a `name`"),
        ({"covers": "lora"}, "needs `covers`"),
        ({"covers": ["steering"]}, "did you mean 'extra.steering'"),
        ({"extra_keys": None}, "needs a method"),
    ],
)
def test_a_malformed_plugin_fails_at_start_up(attributes, message):
    with pytest.raises(ConfigError, match=message):
        make_engine(plugins=[Plugin(**attributes)], producers=[])


def test_a_plugin_cannot_pass_for_a_built_in_producer():
    imitator = make_engine(plugins=[Plugin(lambda request: [ExtraKey("s")])])
    salted = make_engine().keys(Request(P, cache_salt="s"))
    assert shared_chunks(imitator.keys(Request(P)), salted) == 0


def test_a_tracker_asks_again_a_producer_that_reads_tokens():
    engine = make_engine(chunk_size=2, producers=[f"{__name__}:AfterMarker"])
    tracker = engine.track(Request([1, 2]))
    tracker.extend([3, 99])
    request = Request([1, 2, 3, 99])
    assert tracker.keys == pickle.loads(pickle.dumps(engine)).keys(request)
    assert shared_chunks(tracker.keys, make_engine(chunk_size=2).keys(request)) == 1


def test_a_tracker_does_not_ask_other_producers_again():
    calls = []
    tracker = make_engine(plugins=[Plugin(lambda request: calls.append(1) or [])]).track(Request(P))
    tracker.extend(P)
    assert len(calls) == 1


def test_the_example_plugin_installed_and_named_in_a_config(tmp_path):
    source = shutil.copytree(ROOT / "examples/steering-plugin", tmp_path / "source")
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-build-isolation"]
    subprocess.run([*install, "--no-index", "--target", tmp_path / "site", source], check=True)
    steered = [{"vector": "calm", "scale": scale, "start": 600} for scale in (2, 2.0, 3)]
    records = [{"tokens": P}, *({"tokens": P, "extra": {"steering": each}} for each in steered)]
    log = write_log(tmp_path / "log", records)

    def keys(status=0, **settings):
        config = write_config(tmp_path / "config", BASE | settings)
        env = {"PYTHONPATH": str(tmp_path / "site")}
        done = run_cli("keys", log, "--config", config, "--json", env=env, status=status)
        return [answer.get("keys") or answer["error"] for answer in json_lines(done.stdout)]

    plain, two, two_again, three = by_entry_point = keys(producers=["steering"])
    assert two == two_again and two[:2] == three[:2] == plain[:2]
    assert len({rows[2]["key"] for rows in (plain, two, three)}) == 3
    assert keys(producers=["keyengine_steering:SteeringProducer"]) == by_entry_point
    with_option = keys(producers=["steering"], producer={"steering": {"library": "v2"}})
    assert with_option[0] == plain and with_option[1] != two
    # Installed but not named, it is not loaded.
    not_named = keys(status=1)
    assert not_named[0] == plain and "no configured producer covers" in not_named[1]


@pytest.mark.parametrize("lora", [LoRA("é", start=3), LoRA("name", digest="ab")])
@pytest.mark.parametrize("options", [{}, {"engine": "vllm"}])
def test_a_built_in_s_quick_path_gives_its_extra_keys(lora, options):
    media = [Media("é", 9, 2), Media("uuid:1", 0, 5)]
    request = Request(P, media, lora, "salt", numpy.ones((2, 2)))
    producers = make_engine(producer={"mm_hash": options}).producers
    quick = [producer for producer in producers if hasattr(producer, "encoded_keys")]
    assert len(quick) == 4
    for producer in quick:
        assert producer.encoded_keys(request) == [
            (producer.name, values.encode(key.value), key.start, key.end)
            for key in producer.extra_keys(request)
        ]


def test_a_tenant_s_scope_is_right_however_many_were_seen():
    class Caseless(str):
        __hash__ = lambda self: hash(self.lower())  # noqa: E731
        __eq__ = lambda self, other: self.lower() == other.lower()  # noqa: E731

    engine = make_engine()
    for salt in [Caseless("a"), Caseless("A"), *map(str, range(1100)), "a", "0"]:
        assert engine.keys(Request([], cache_salt=salt)).scope.tenant == tenant_handle(salt)
