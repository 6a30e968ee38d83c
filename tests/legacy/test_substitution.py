import json
from types import SimpleNamespace

import pytest
import torch

from keyengine import IdentityError, Media, Request, RequestError
from keyengine.producers.placeholder_substitution import (
    PlaceholderSubstitution,
    apply_mm_hashes_to_token_ids,
    mm_hash_to_token_values,
)
from support import ROOT, make_engine

NEW, OLD = (
    json.loads((ROOT / f"tests/data/lmcache-vectors/{name}.json").read_text())
    for name in ("mm_substitution", "mm_substitution_int16")
)


def span(offset, length):
    return SimpleNamespace(offset=offset, length=length)


def rewritten(tokens, media, schema):
    packed = PlaceholderSubstitution.rewrite(Request(tokens, mm=media), schema)
    return Request.from_packed(packed).tokens.tolist()


def test_values_are_lmcache_s():
    for row in NEW["values"]:
        assert mm_hash_to_token_values(row["identifier"], row["length"]) == tuple(row["values"])
    for row in OLD["values"]:
        if row["identifier"]:  # an empty id is refused before it gets this far
            assert rewritten([1], [Media(row["identifier"], 0, 1)], 0) == [row["value"]]


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
@pytest.mark.parametrize("case", NEW["apply"], ids=lambda case: case["name"])
def test_the_drop_in_changes_the_tensor_in_place(case, dtype):
    tensor = torch.tensor(case["tokens"], dtype=dtype)
    result = apply_mm_hashes_to_token_ids(
        token_ids=tensor,
        mm_hashes=[item["identifier"] for item in case["mm"]],
        mm_positions=[span(item["offset"], item["length"]) for item in case["mm"]],
    )
    assert result is tensor and tensor.tolist() == case["expected"]


@pytest.mark.parametrize(("schema", "vectors"), [(0, OLD), (1, NEW)], ids=["16-bit", "31-bit"])
def test_the_producer_rewrites_a_copy(schema, vectors):
    for case in vectors["apply"]:
        media = [Media(**item) for item in case["mm"] if item["length"]]
        assert rewritten(case["tokens"], media, schema) == case["expected"], case["name"]


def test_every_character_of_the_id_reaches_every_value():
    identifier = "d6140e61" * 8
    variants = [identifier, *(identifier[:i] + "f" + identifier[i + 1 :] for i in range(64))]
    values = [value for each in variants for value in mm_hash_to_token_values(each, 8)]
    assert len(set(values)) == len(values)


def test_values_depend_on_position_keep_their_prefix_and_fill_31_bits():
    values = mm_hash_to_token_values("image", 2000)
    assert len(set(values)) == 2000 and min(values) >= 0 and 2**30 < max(values) < 2**31
    assert all(mm_hash_to_token_values("image", n) == values[:n] for n in (0, 1, 7, 8, 9, 1999))
    assert mm_hash_to_token_values("image", 70_000)[:2000] == values


def test_a_span_is_clipped_without_deriving_the_rest():
    tensor = apply_mm_hashes_to_token_ids(torch.tensor([5, 5, 5]), ["a"], [span(1, 10**15)])
    assert tensor.tolist() == [5, *mm_hash_to_token_values("a", 2)]


def test_ids_that_collide_in_16_bits_differ_in_31():
    a, b = ([Media(name, 1, 4)] for name in ("0x1234", "0x11234"))
    assert rewritten([1] * 6, a, 0) == rewritten([1] * 6, b, 0)
    assert rewritten([1] * 6, a, 1) != rewritten([1] * 6, b, 1)


@pytest.mark.parametrize(
    ("tensor", "positions", "message"),
    [
        (torch.tensor([1, 2]), [], "1 items and mm_positions 0"),
        (torch.tensor([1, 2]), [span(-1, 1)], "negative"),
        (torch.tensor([1, 2], dtype=torch.int16), [span(0, 1)], "int16"),
        (torch.tensor([[1, 2]]), [span(0, 1)], "shape"),
    ],
)
def test_the_drop_in_refuses_what_would_lose_an_image(tensor, positions, message):
    with pytest.raises(RequestError, match=message):
        apply_mm_hashes_to_token_ids(tensor, ["a"], positions)
    assert tensor.flatten().tolist() == [1, 2]


def test_a_negative_length_is_a_value_error_as_in_lmcache():
    with pytest.raises(ValueError, match="non-negative"):
        mm_hash_to_token_values("a", -1)


@pytest.mark.filterwarnings("error")
def test_the_producer_is_deprecated_outside_a_migration_and_keys_no_schema_2_media():
    settings = {"producers": ["placeholder_substitution"], "legacy": {"vllm": False}}
    request = Request(range(256), mm=[Media("a", 0, 4)])
    migrating = make_engine(**settings, phase="legacy")
    assert list(migrating.track(request).plan.reads[0]) == list(migrating.legacy_keys(request))
    with pytest.warns(DeprecationWarning, match="placeholder_substitution"):
        native = make_engine(**settings)
    for refused in (native.keys, migrating.keys, lambda r: migrating.track(r).keys):
        with pytest.raises(IdentityError, match="add 'mm_hash'"):
            refused(request)
