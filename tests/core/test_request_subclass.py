"""A subclass of Request may supply its identity through the properties."""

import pytest

from keyengine import IdentityError, LoRA, Media, Request
from support import make_engine

TOKENS = [1] * 512
IDENTITY = {
    "lora": LoRA("a", "d"),
    "cache_salt": "tenant",
    "mm": (Media("content:a", 3, 4),),
    "tags": {"team": "a"},
}


def overriding(field):
    return type("Own", (Request,), {field: property(lambda self: IDENTITY[field])})(TOKENS)


@pytest.mark.parametrize("field", IDENTITY)
def test_an_overridden_field_is_keyed(field):
    engine = make_engine()
    expected = engine.keys(Request(TOKENS, **{field: IDENTITY[field]}))
    assert expected.digests != engine.keys(Request(TOKENS)).digests
    request = overriding(field)
    assert engine.keys(request) == engine.track(request).keys == expected
    assert engine.plan(request).reads == (expected,)


def test_an_overridden_field_that_no_producer_covers_is_refused():
    with pytest.raises(IdentityError, match="lora"):
        make_engine(producers=["mm_hash"]).keys(overriding("lora"))
