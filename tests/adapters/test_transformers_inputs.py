"""Reading a processor's output, which needs torch and not transformers."""

import pytest
import torch

from keyengine import KeyEngineError, Media, Request
from keyengine.adapters.transformers import to_request

PAD = 99
TOKENS = [1, 7, PAD, PAD, PAD, 7, PAD, PAD, PAD, 7, 2]


def inputs(*shades, tokens=TOKENS, **changes):
    ids = torch.tensor([tokens])
    return {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "mm_token_type_ids": (ids > 2).long(),
        "pixel_values": torch.stack([torch.full((3, 4, 4), shade) for shade in shades])[None],
        "pixel_attention_mask": torch.ones(1, len(shades), 4, 4),
    } | changes


def test_each_tile_has_its_own_id_and_a_padding_tile_has_none():
    first, second = (to_request(inputs(*shades)).mm for shades in [(1.0, 2.0), (1.0, 0.0, 3.0)])
    assert [(item.offset, item.length) for item in first] == [(2, 3), (6, 3)]
    assert (first[0] == second[0], first[1] == second[1]) == (True, False)


def test_the_pixel_mask_is_part_of_the_id():
    masked = inputs(1.0, 2.0)
    masked["pixel_attention_mask"][0, 1, 2:] = 0
    assert to_request(masked).mm[1] != to_request(inputs(1.0, 2.0)).mm[1]


def test_identity_in_the_mapping_is_passed_on():
    identity = {"mm": [Media("a", 1, 9)], "lora": "sql", "cache_salt": "acme", "tags": {"t": 1}}
    assert to_request(inputs(1.0, 2.0) | identity) == Request(TOKENS, **identity)
    for ids in ([1, 2], [[1, 2]], torch.tensor([1, 2])):
        assert to_request({"input_ids": ids, "pixel_values": None}) == Request([1, 2])


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ([1, 2], "invalid_request"),
        ({}, "invalid_request"),
        ({"input_ids": 5}, "invalid_request"),
        ({"input_ids": [[1], [2]]}, "batch"),
        ({"input_ids": [1, 2], "attention_mask": [0, 1]}, "attention_mask"),
        ({"input_ids": [1], "pixel_values_videos": torch.ones(1)}, "unknown_field"),
        (inputs(1.0), "media_positions"),
        (inputs(1.0, 2.0, tokens=[PAD, PAD, 1, PAD]), "media_positions"),
        (inputs(1.0, 2.0, mm_token_type_ids=None), "media_positions"),
        (inputs(1.0, 2.0, inputs_embeds=torch.ones(1, 11, 4)), "media_positions"),
        (inputs(1.0, 2.0, pixel_values=torch.ones(2, 3, 4, 4)), "invalid_request"),
        (inputs(1.0, 2.0, mm=[]), "placeholder"),
    ],
)
def test_what_cannot_be_represented_is_refused(given, reason):
    with pytest.raises(KeyEngineError) as refusal:
        to_request(given)
    assert refusal.value.reason == reason
