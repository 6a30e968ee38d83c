import hashlib
import io
import json
import random
import shutil
import struct

import numpy
import pytest
import torch
from PIL import Image

from keyengine import PromptEmbeds, RequestError, adapter_digest, media_id
from keyengine.schema.reference import encode

PIXELS = bytes(range(250)) * 12


def paletted(palette):
    image = Image.frombytes("P", (30, 100), PIXELS)
    image.putpalette(palette)
    return image


def reopened(image, **options):
    file = io.BytesIO()
    image.save(file, "PNG", **options)
    return Image.open(file)


def test_whatever_the_model_could_see_differently_has_another_id():
    array = numpy.frombuffer(PIXELS, numpy.uint8)
    turned = Image.Exif()
    turned[0x0112] = 6
    grey = Image.frombytes("L", (30, 100), PIXELS)
    ids = [
        *map(media_id, [PIXELS, PIXELS + b"\0", grey, Image.frombytes("L", (100, 30), PIXELS)]),
        media_id(Image.frombytes("RGB", (10, 100), PIXELS)),
        media_id(paletted([1, 2, 3] * 256)),
        media_id(paletted([3, 2, 1] * 256)),
        media_id(reopened(paletted([3, 2, 1] * 256), transparency=0)),
        media_id(reopened(grey, exif=turned)),
        *map(media_id, [array, array.reshape(30, 100), array.reshape(100, 30), array.view("i1")]),
        *(media_id(torch.zeros(4, dtype=dtype)) for dtype in (torch.bfloat16, torch.float16)),
        *map(media_id, [[grey], [grey, PIXELS], [PIXELS, grey]]),
        *(media_id([grey], options={"fps": rate}) for rate in (1, 2)),
    ]
    assert len(set(ids)) == len(ids)


def test_equal_content_has_one_id_however_it_is_held():
    array = numpy.arange(12, dtype=numpy.float32).reshape(3, 4)
    forms = [
        array.astype(">f4"),
        numpy.asfortranarray(array),
        numpy.repeat(array, 2, axis=1)[:, ::2],
        torch.tensor(array, requires_grad=True),
        torch.tensor(array.T.copy()).t(),
    ]
    assert set(map(media_id, forms)) == {media_id(array)}
    image = Image.frombytes("RGB", (10, 100), PIXELS)
    assert media_id(reopened(image)) == media_id(image)
    assert media_id(b"", options={"a": 1, "b": 2}) == media_id(b"", options={"b": 2, "a": 1})


def test_bfloat16_is_read_exactly():
    column = torch.tensor([[1.0, 9.0], [-2.0, 9.0]], dtype=torch.bfloat16)[:, :1]
    head = encode(["keyengine/2/row", "bfloat16", 1])
    expected = [hashlib.sha256(head + bytes.fromhex(row)).digest() for row in ("803f", "00c0")]
    assert list(PromptEmbeds.from_array(column).rows) == expected


def test_ids_follow_the_spec(adapter):
    def digest(value):
        return hashlib.sha256(encode(value)).hexdigest()

    pixels = hashlib.sha256(PIXELS).digest()
    for media, content in (
        (PIXELS, ["bytes", pixels]),
        (numpy.frombuffer(PIXELS, numpy.uint8), ["array", "uint8", [3000], pixels]),
        (Image.frombytes("L", (30, 100), PIXELS), ["image", "L", [30, 100], None, None, 1, pixels]),
        ([PIXELS], ["frames", [["bytes", pixels]]]),
    ):
        assert media_id(media) == "media:" + digest(["keyengine/2/media", content, {}])
    settings = {"r": 8, "lora_alpha": 16, "target_modules": ["q", "v"]}
    weights = {"adapter_model.safetensors": hashlib.sha256(b"weights").digest()}
    assert adapter_digest(adapter) == digest(["keyengine/2/adapter", settings, weights])


@pytest.mark.parametrize(
    ("media", "message"),
    [
        ("cat.png", "pass its bytes"),
        (numpy.array([object()]), "dtype object"),
        (torch.eye(2).to_sparse(), "not a dense tensor"),
        (7, "of type int"),
    ],
)
def test_media_that_cannot_be_read_exactly_is_refused(media, message):
    with pytest.raises(RequestError, match=message):
        media_id(media)


def test_an_animation_is_not_taken_for_its_first_frame():
    frames = [Image.new("RGB", (2, 2), colour) for colour in ("red", "blue")]
    with pytest.raises(RequestError, match="several frames"):
        media_id(reopened(frames[0], save_all=True, append_images=frames[1:]))


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def test_a_phone_s_photo_with_a_gain_map_is_named_by_its_picture():
    red, blue, grey = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue", "grey"))

    def photo(picture, extra):
        return Image.open(io.BytesIO(saved(picture, "MPO", save_all=True, append_images=[extra])))

    assert photo(red, grey).is_animated
    assert media_id(photo(red, grey)) == media_id(photo(red, blue))
    assert media_id(photo(red, grey)) != media_id(photo(blue, grey))
    second = photo(red, grey)
    second.seek(1)
    assert media_id(second) != media_id(photo(red, grey))


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("block", [b"garbage!", b"II*\0", b"II*\0\x08\0\0\0\xff\xff"])
def test_a_damaged_exif_block_counts_as_none(kind, block):
    picture = Image.linear_gradient("L").convert("RGB")
    damaged = Image.open(io.BytesIO(saved(picture, kind, exif=b"Exif\0\0" + block)))
    whole = media_id(Image.open(io.BytesIO(saved(picture, kind))))
    assert [media_id(damaged), media_id(damaged)] == [whole, whole]


def test_an_orientation_written_as_a_fraction_gets_an_id():
    def turned(numerator):
        entry = struct.pack("<IHHHIII", 8, 1, 0x0112, 5, 1, 26, 0)
        block = b"Exif\0\0II*\0" + entry + struct.pack("<II", numerator, 1)
        return media_id(reopened(Image.new("L", (2, 3)), exif=block))

    assert turned(6) == turned(6) != turned(3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "GIF"])
def test_a_damaged_file_gets_an_id_or_a_refusal(kind):
    turned = Image.Exif()
    turned[0x0112] = 6
    whole = saved(Image.frombytes("RGB", (10, 100), PIXELS), kind, exif=turned)
    rng = random.Random(0)
    outcomes = set()
    for _ in range(100):
        data = bytearray(whole)
        for _ in range(3):
            data[rng.randrange(40, len(data))] = rng.randrange(256)
        try:
            image = Image.open(io.BytesIO(data[: rng.choice([None, len(data) // 2])]))
        except Exception:
            continue
        if image.width * image.height < 10**6:
            try:
                outcomes.add(media_id(image)[:6])
            except RequestError:
                outcomes.add("refused")
    assert "media:" in outcomes


def write_adapter_config(folder, **changes):
    settings = {"r": 8, "lora_alpha": 16, "target_modules": ["v", "q"], "peft_version": "1"}
    (folder / "adapter_config.json").write_text(json.dumps(settings | changes))


@pytest.fixture
def adapter(tmp_path):
    folder = tmp_path / "adapter"
    folder.mkdir()
    write_adapter_config(folder)
    (folder / "adapter_model.safetensors").write_bytes(b"weights")
    return folder


def test_an_adapter_has_one_digest_wherever_and_however_it_was_saved(adapter, tmp_path):
    moved = shutil.copytree(adapter, tmp_path / "elsewhere")
    write_adapter_config(moved, target_modules=["q", "v"], base_model_name_or_path="/mnt/base")
    (moved / "README.md").write_text("notes")
    assert adapter_digest(moved) == adapter_digest(adapter)


def test_what_a_trainer_leaves_beside_an_adapter_changes_nothing(adapter, tmp_path):
    checkpoint = shutil.copytree(adapter, tmp_path / "checkpoint-500")
    shutil.copytree(adapter, checkpoint / "adapter_model")
    (checkpoint / "optimizer.pt").write_bytes(b"state")
    (checkpoint / "adapter_model.bak").symlink_to(tmp_path / "gone")
    assert adapter_digest(checkpoint) == adapter_digest(adapter)


def test_an_adapter_of_links_as_in_the_hub_cache_has_its_files_digest(adapter, tmp_path):
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    for file in adapter.iterdir():
        (snapshot / file.name).symlink_to(file)
    assert adapter_digest(snapshot) == adapter_digest(adapter)


def test_new_weights_or_settings_in_place_change_the_digest(adapter):
    digests = {adapter_digest(adapter)}
    (adapter / "adapter_model.safetensors").write_bytes(b"Weights")
    digests.add(adapter_digest(adapter))
    write_adapter_config(adapter, lora_alpha=32)
    assert len(digests | {adapter_digest(adapter)}) == 3


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
def test_an_incomplete_adapter_is_refused(adapter, name):
    (adapter / name).unlink()
    with pytest.raises(RequestError, match="cannot digest the adapter"):
        adapter_digest(adapter)
