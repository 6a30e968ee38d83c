import itertools
from functools import partial

import pytest
from msgspec.structs import replace

from keyengine import ConfigError, ExtraKey, IdentityError, Media, PromptEmbeds, Request
from keyengine.producers.loader import BUILT_IN
from keyengine.testing import ConformanceError, Pair, check_connector, check_producer
from keyengine.testing.cases import Cases
from support import make_engine

ENGINE = make_engine(chunk_size=8)
P = list(range(32))


def without(field, request):
    return ENGINE.keys(request.replace(**{field: None}))


def with_16_bit_ids(request):
    ENGINE.keys(request)
    return ENGINE.keys(
        request.replace(mm=[replace(m, identifier=m.identifier[-4:]) for m in request.mm])
    )


def with_names_only(request):
    return ENGINE.keys(request.replace(lora=request.lora and replace(request.lora, digest=None)))


def with_no_mask(request):
    embeds = request.prompt_embeds
    rows = embeds and PromptEmbeds(tuple(row or bytes(32) for row in embeds.rows))
    return ENGINE.keys(request.replace(prompt_embeds=rows))


def with_python_s_hash(request):
    return [hash(str(key)) for key in ENGINE.keys(request)]


def never_hitting(request, counter=itertools.count()):  # noqa: B008
    return [next(counter) for _ in ENGINE.keys(request)]


def bound_to_the_length(request):
    return [f"{key}/{len(request.tokens)}" for key in ENGINE.keys(request)]


def trusting_any_id(request):
    media = [Media(item.identifier.encode().hex(), item.offset, item.length) for item in request.mm]
    return ENGINE.keys(request.replace(mm=media))


def refusing_tags(request):
    if request.tags:
        raise IdentityError("no tags here")
    return ENGINE.keys(request)


def failure(keys_of, **options):
    with pytest.raises(ConformanceError) as caught:
        check_connector(keys_of, chunk_size=8, **options)
    return caught.value


@pytest.mark.parametrize("chunk_size", [1, 8, 256])
def test_the_engine_conforms(chunk_size):
    check_connector(make_engine(chunk_size=chunk_size).keys, chunk_size=chunk_size)


@pytest.mark.parametrize(
    ("keys_of", "dropped"),
    [
        (partial(without, "cache_salt"), {"cache_salt"}),
        (partial(without, "tags"), {"tags"}),
        (partial(without, "lora"), {"lora.name", "lora.digest", "lora.start"}),
        (partial(without, "prompt_embeds"), {"prompt_embeds.rows", "prompt_embeds.mask"}),
        (partial(without, "mm"), {"mm.identifier", "mm.length", "mm.overlap"}),
        (with_16_bit_ids, {"mm.identifier", "mm.overlap"}),
        (with_names_only, {"lora.digest"}),
        (with_no_mask, {"prompt_embeds.mask"}),
    ],
    ids=lambda value: min(value) if isinstance(value, set) else "",
)
def test_a_dropped_field_is_named(keys_of, dropped):
    error = failure(keys_of)
    assert error.dropped == dropped and str(error).startswith(f"the keys drop {min(dropped)}")


@pytest.mark.parametrize(
    ("keys_of", "message"),
    [
        (with_python_s_hash, "UNSTABLE tokens: .* another process"),
        (never_hitting, "UNSTABLE tokens: .* second time"),
        (bound_to_the_length, "MISS tokens: a text and its prefix"),
        (trusting_any_id, "UNSAFE mm.counter_id"),
        (refusing_tags, "MISS tags: .*refused"),
    ],
)
def test_other_faults_are_named(keys_of, message):
    with pytest.raises(ConformanceError, match=message) as caught:
        check_connector(keys_of, chunk_size=8)
    assert not caught.value.dropped


def test_what_an_engine_cannot_express_can_be_left_out():
    check_connector(refusing_tags, chunk_size=8, unsupported=["tags"])
    with pytest.raises(ConfigError, match="did you mean 'tags'"):
        check_connector(refusing_tags, chunk_size=8, unsupported=["tag"])
    with pytest.raises(ConfigError, match="top of a module"):
        check_connector(lambda request: ENGINE.keys(request), chunk_size=8)


@pytest.mark.parametrize("name", ["mm_hash", "lora", "cache_salt", "prompt_embeds", "tags"])
def test_the_built_in_producers_conform(name):
    producer = BUILT_IN[name]()
    check_producer(
        producer, [p for p in Cases(8, 9).pairs() if p.field.startswith(producer.covers)]
    )


class Steering:
    name, covers = "steering", ("extra.steering",)

    def __init__(self, fault=None):
        self.fault = fault

    def extra_keys(self, request):
        if "steering" not in request.extra:
            return []
        vector, scale = request.extra["steering"]
        faulty = {
            "scale": vector,
            "length": [vector, scale, len(request.tokens)],
            "hash": hash(f"{vector}{scale}"),
        }
        return [ExtraKey(faulty.get(self.fault, [vector, scale]))]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("scale", "the keys drop steering.scale"),
        ("length", "its prefix"),
        ("hash", "another process"),
    ],
)
def test_a_broken_producer_fails_where_the_sound_one_passes(fault, message):
    a, b = (Request(P, extra={"steering": ["calm", scale]}) for scale in (1, 2))
    check_producer(Steering(), [Pair("steering.scale", a, b)])
    with pytest.raises(ConformanceError, match=message):
        check_producer(Steering(fault), [Pair("steering.scale", a, b)])
