"""The acceptance matrix through transformers, with SmolVLM-256M and SmolLM2-135M.

Every run through the cache is compared with a cold run by its logits, since the text can stay
right while the KV is wrong.
"""

import functools
import json
import subprocess
import sys

import peft
import pytest
import torch
import transformers

from engines.transformers.builders import (
    LLM,
    TOLERANCE,
    VLM,
    WITH_LOGITS,
    Blind,
    chat,
    checked,
    drift,
    load,
    save_adapter,
    square,
    text_inputs,
)
from keyengine import IdentityError, Media, adapter_digest
from keyengine.adapters.transformers import PrefixCache, to_request
from keyengine.stores import open_store
from support import ROOT

CHUNK = 8
# What the fixture `vlm` adds to the model changes no KV.
SETTINGS = {
    "chunk_size": CHUNK,
    "waive": [f"{__name__}.vlm.<locals>.remembering", "model.tiles_seen"],
}
QUESTION = "What colour is the image? Answer in one word."
RED, GREEN, BLUE = (square(colour) for colour in ("red", "green", "blue"))


@pytest.fixture(scope="module")
def vlm():
    """SmolVLM, which remembers what its vision tower gave for a tile, and counts the tiles.

    The tower takes nine tenths of a run. The tests of the demo and of a restart run it afresh.
    """
    model = load(VLM)
    tower, outputs = model.model.vision_model, {}
    encode, tower.tiles_seen = tower.forward, 0

    def remembering(pixel_values, patch_attention_mask, **options):
        states = []
        for tile, mask in zip(pixel_values, patch_attention_mask, strict=True):
            content = tile.numpy().tobytes() + mask.numpy().tobytes()
            if content not in outputs:
                outputs[content] = encode(tile[None], mask[None], **options)
            states.append(outputs[content].last_hidden_state)
        tower.tiles_seen += len(states)
        return type(outputs[content])(last_hidden_state=torch.cat(states))

    tower.forward = remembering
    return model


@pytest.fixture(scope="module")
def processor():
    return transformers.AutoProcessor.from_pretrained(VLM)


@pytest.fixture
def ask(processor):
    return functools.partial(chat, processor)


@pytest.fixture
def store(tmp_path):
    return open_store(tmp_path / "kv", create=True)


def cache_of(model, store, blind=False):
    settings = SETTINGS | {"revision": "v1"} | ({"producers": []} if blind else {})
    return PrefixCache(model, store, settings, plugins=[Blind()] if blind else [])


@pytest.fixture
def run(vlm, store):
    return functools.partial(checked, cache_of(vlm, store), vlm)


def floor(position):
    return position // CHUNK * CHUNK


def whole(inputs):
    """The most that a prompt with text after its last image can hit."""
    length = inputs["input_ids"].shape[1]
    return min(floor(length), length - 1)


def tiles(vlm, inputs):
    return to_request(inputs, vlm).mm


def test_another_image_misses_and_the_same_one_hits(vlm, ask, run):
    red, blue = ask(RED, QUESTION), ask(BLUE, QUESTION)
    assert torch.equal(red["input_ids"], blue["input_ids"])
    assert [run(each) for each in (red, blue, red, blue)] == [0, 0, whole(red), whole(blue)]
    assert run(ask(square("blue"), "What colour is the sky?")) >= tiles(vlm, blue)[0].end


def test_a_hit_skips_the_vision_tower(vlm, ask, store):
    cache, tower, inputs = cache_of(vlm, store), vlm.model.vision_model, ask(RED, QUESTION)
    seen = []
    for _ in range(2):
        tower.tiles_seen = 0
        cache.generate(inputs, max_new_tokens=1)
        seen.append(tower.tiles_seen)
    assert seen == [1, 0]


def test_1000_images_of_one_shape_have_1000_names(vlm, ask, store):
    engine, inputs, names = cache_of(vlm, store).engine, dict(ask(RED, QUESTION)), set()
    for number in range(1000):
        inputs["pixel_values"][0, 0, 0, number // 100, number % 100] -= 1 / 128
        names.add(engine.keys(to_request(inputs, vlm))[-1])
    assert len(names) == 1000


def test_a_span_at_every_offset_from_a_chunk_boundary(vlm, ask, run):
    offsets = set()
    for words in range(CHUNK, 2 * CHUNK):
        # Another first word keeps these prompts from sharing with each other.
        lead = f"{'ABCDEFGH'[words % CHUNK]}{' a' * words}"
        red, blue = ask(lead, RED, QUESTION), ask(lead, BLUE, QUESTION)
        start = tiles(vlm, red)[0].offset
        offsets.add(start % CHUNK)
        cold = vlm.generate(**blue, **WITH_LOGITS)
        assert [run(red), run(blue, cold), run(blue, cold)] == [0, floor(start), whole(blue)]
    assert offsets == set(range(CHUNK))


def test_mixed_text_and_media_share_up_to_the_first_difference(vlm, ask, run):
    lead, middle = (
        "Here are two pictures from my trip to the coast.",
        " and then, some days later, ",
    )
    first = ask(lead, RED, middle, BLUE, QUESTION)
    assert run(first) == 0
    assert run(ask(lead, RED, middle, GREEN, QUESTION)) == floor(tiles(vlm, first)[1].offset)
    assert run(ask(lead, " Tell me about the coast.")) == CHUNK


def test_reordered_images_miss(vlm, ask, run):
    first, second = ask(RED, BLUE, QUESTION), ask(BLUE, RED, QUESTION)
    assert [run(each) for each in (first, second, second)] == [0, 0, whole(second)]


def test_a_video_shares_the_frames_before_the_one_that_differs(vlm, ask, run):
    def video(*frames):
        """SmolVLM takes a video as timestamped frames."""
        stamped = [(f"\nFrame from 00:0{n}:", frame) for n, frame in enumerate(frames)]
        return ask("A video.", *[part for pair in stamped for part in pair], "\nWhat happens?")

    first, second = video(RED, RED, GREEN), video(RED, RED, BLUE)
    shared = floor(tiles(vlm, first)[2].offset)
    assert [run(each) for each in (first, second, first)] == [0, shared, whole(first)]


def forget_from(cache, store, request, position):
    keys = cache.engine.keys(request)
    names = [str(key) for key, (_, end) in zip(keys, keys.spans, strict=True) if end > position]
    store.delete(entry for entry in store.find(names) if entry)


def test_a_store_that_ends_inside_an_image_resumes_at_its_start(vlm, ask, store):
    cache, inputs = cache_of(vlm, store), ask("Two pictures:", RED, BLUE, QUESTION)
    request, cold = to_request(inputs, vlm), vlm.generate(**inputs, **WITH_LOGITS)
    checked(cache, vlm, inputs, cold)
    for item in request.mm:
        for inside in (item.offset + CHUNK, item.end - 1):
            forget_from(cache, store, request, inside)
            assert checked(cache, vlm, inputs, cold) == item.offset
    assert checked(cache, vlm, inputs, cold) == whole(inputs)


def test_a_split_image_resumes_between_its_tiles(vlm, ask, store):
    picture = square("red", (128, 64))
    picture.paste("blue", (64, 0, 128, 64))
    inputs = ask(picture, QUESTION, do_image_splitting=True, size={"longest_edge": 1024})
    cache, request = cache_of(vlm, store), to_request(inputs, vlm)
    assert len(request.mm) == 3
    cold = vlm.generate(**inputs, **WITH_LOGITS)
    checked(cache, vlm, inputs, cold)
    forget_from(cache, store, request, request.mm[1].offset + 30)
    vlm.model.vision_model.tiles_seen = 0
    assert checked(cache, vlm, inputs, cold) == request.mm[1].offset
    assert vlm.model.vision_model.tiles_seen == 2


def test_a_generation_that_is_stopped_resumes_from_its_own_output(vlm, ask, store):
    """transformers has no scheduler, so the caller preempts: it stops, and submits again."""
    cache, inputs = cache_of(vlm, store), ask(BLUE, "Describe the image at length.")
    so_far = cache.generate(inputs, min_new_tokens=20, max_new_tokens=20).output[0]
    resumed = dict(inputs) | text_inputs(so_far.tolist())
    assert checked(cache, vlm, resumed) == floor(len(so_far) - 1) > inputs["input_ids"].shape[1]
    forget_from(cache, store, to_request(resumed, vlm), 0)
    assert checked(cache, vlm, resumed) == 0


def test_two_salts_do_not_share(ask, run):
    inputs, salts = ask(RED, QUESTION), ["acme", "zenith", None, "acme", ""]
    assert [run(inputs, cache_salt=salt) for salt in salts] == [0, 0, 0, *[whole(inputs)] * 2]


def test_the_callers_ids_stand_for_the_pixels_and_must_cover_them(vlm, ask, run, store):
    inputs = ask(RED, BLUE, QUESTION)
    media = [Media(f"photo-{n}", at.offset, at.length) for n, at in enumerate(tiles(vlm, inputs))]
    assert [run(inputs, mm=media) for _ in range(2)] == [0, whole(inputs)]
    cache = cache_of(vlm, store)
    assert cache.generate(inputs, mm=media[:1], max_new_tokens=1).bypass == "placeholder"
    without_pixels = text_inputs(inputs["input_ids"][0].tolist())
    assert cache.generate(without_pixels, max_new_tokens=1).bypass == "placeholder"


def test_the_processors_output_is_enough_if_it_marks_the_media(vlm, ask):
    marked = ask("Compare", RED, "and", BLUE, return_mm_token_type_ids=True)
    assert to_request(marked) == to_request(marked, vlm)
    with pytest.raises(IdentityError, match="return_mm_token_type_ids"):
        to_request(ask(RED, QUESTION, return_mm_token_type_ids=False))


def test_with_identity_off_the_detector_fires_for_an_image(vlm, ask, store):
    cache, blue = cache_of(vlm, store, blind=True), ask(BLUE, QUESTION)
    checked(cache, vlm, ask(RED, QUESTION))
    with pytest.raises(AssertionError, match="logits differ"):
        checked(cache, vlm, blue)


_AFTER_A_RESTART = """
import json, sys, torch, transformers
from engines.transformers.builders import *
from keyengine.adapters.transformers import PrefixCache
from keyengine.stores import open_store

cache = PrefixCache(load(VLM), open_store(sys.argv[1]), {"chunk_size": 8})
processor = transformers.AutoProcessor.from_pretrained(VLM)
prompts = [chat(processor, square(colour), sys.argv[2]) for colour in ("red", "blue")]
results = [cache.generate(inputs, **WITH_LOGITS) for inputs in prompts]
print(json.dumps([[each.hit_tokens, each.output.logits[0][0].tolist()] for each in results]))
"""


def test_after_a_restart_the_same_image_hits_and_another_misses(
    vlm, ask, store, tmp_path, monkeypatch
):
    red, blue = ask(RED, QUESTION), ask(BLUE, QUESTION)
    checked(PrefixCache(vlm, store, SETTINGS), vlm, red)
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    command = [sys.executable, "-c", _AFTER_A_RESTART, tmp_path / "kv", QUESTION]
    printed = subprocess.run(command, cwd=ROOT / "tests", stdout=subprocess.PIPE, check=True).stdout
    results = json.loads(printed.splitlines()[-1])
    assert [hit for hit, _ in results] == [whole(red), 0]
    for (_, logits), inputs in zip(results, (red, blue), strict=True):
        cold = vlm.generate(**inputs, **WITH_LOGITS).logits[0][0]
        assert (torch.tensor(logits) - cold).abs().max() < TOLERANCE


def test_the_demo_shows_the_wrong_answer_and_the_right_one():
    command = [sys.executable, ROOT / "examples" / "demo_vlm.py"]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    rows = [line.lower().split() for line in printed.splitlines() if line.startswith("  ")]
    assert [(row[0], row[1].rstrip("."), int(row[2]) > 0) for row in rows if row[0] != "image"] == [
        ("red", "red", False),
        ("blue", "red", True),
        ("red", "red", False),
        ("blue", "blue", False),
        ("blue", "blue", True),
    ]


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    base, folder = load(LLM), tmp_path_factory.mktemp("adapters")
    for seed, name in enumerate(["sql", "poems"]):
        save_adapter(base, folder / name, seed)
    model = peft.PeftModel.from_pretrained(base, folder / "sql", adapter_name="sql")
    model.load_adapter(folder / "poems", adapter_name="poems")
    model.folder = folder
    return model.eval()


@pytest.fixture(scope="module")
def question():
    messages = [{"role": "user", "content": "Name three rivers of Europe."}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(LLM)
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")


def test_two_adapters_and_the_base_model_do_not_share(adapted, question, store):
    cache, hits = cache_of(adapted, store), []
    for _ in range(2):
        for name in ("sql", "poems"):
            adapted.set_adapter(name)
            hits.append(checked(cache, adapted, question))
            assert to_request(question, adapted).lora.digest == adapter_digest(
                adapted.folder / name
            )
        with adapted.disable_adapter():
            hits.append(checked(cache, adapted, question))
    assert hits == [0] * 3 + [whole(question)] * 3


def test_with_identity_off_the_detector_fires_for_an_adapter(adapted, question, store):
    cache = cache_of(adapted, store, blind=True)
    adapted.set_adapter("sql")
    checked(cache, adapted, question)
    adapted.set_adapter("poems")
    result = cache.generate(question, **WITH_LOGITS)
    assert result.hit_tokens == whole(question)
    assert drift(result.output, adapted.generate(**question, **WITH_LOGITS)) > 100 * TOLERANCE
