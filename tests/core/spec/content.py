"""`media_id` and `adapter_digest`: what they give, and what is refused."""

import struct

from core.spec.notation import Case, Refusal, nest

CONFIG = "adapter_config.json"
WEIGHTS = {"adapter_model.safetensors": b"\0weights"}
SETTINGS = '{"r": 8, "lora_alpha": 16, "target_modules": ["q_proj", "v_proj"]}'
PIXELS = bytes(range(6))


def array(dtype, shape, data):
    return {"array": {"dtype": dtype, "shape": shape, "data": data}}


def image(mode, size, pixels=PIXELS, **parts):
    defaults = {"palette": None, "transparency": None, "orientation": 1}
    return {"image": {"mode": mode, "size": size, "pixels": pixels} | defaults | parts}


def folder(settings=SETTINGS, files=WEIGHTS):
    return {"files": {CONFIG: settings} | files}


def media():
    palette = bytes([255, 0, 0, 255, 0, 0, 255, 128])
    indexes = bytes([0, 1, 1, 0, 0, 1])
    for name, content in {
        "no bytes": b"",
        "bytes": PIXELS,
        "an array of those bytes": array("uint8", [6], PIXELS),
        "an array of 2 by 3": array("uint8", [2, 3], PIXELS),
        "an array of 3 by 2": array("uint8", [3, 2], PIXELS),
        "an array of int16": array("int16", [3], PIXELS),
        "an array of bfloat16": array("bfloat16", [3], PIXELS),
        "an array of booleans": array("bool", [6], indexes),
        "a scalar": array("float32", [], struct.pack("<f", 1.5)),
        "an empty array": array("float64", [0, 3], b""),
        "a grey image of 2 by 3": image("L", [2, 3]),
        "a grey image of 3 by 2": image("L", [3, 2]),
        "an RGB image": image("RGB", [2, 1]),
        "an RGBA image": image("RGBA", [1, 1], PIXELS[:4]),
        "a turned image": image("RGB", [2, 1], orientation=6),
        "an image with a transparent colour": image("RGB", [2, 1], transparency=[0, 1, 2]),
        "an image with a palette": image("P", [3, 2], indexes, palette=palette),
        "a transparent index": image("P", [3, 2], indexes, palette=palette, transparency=1),
        "an alpha for each index": image(
            "P", [3, 2], indexes, palette=palette, transparency=b"\0@"
        ),
        "no frames": [],
        "one frame": [PIXELS],
        "frames of each kind": [image("L", [2, 3]), PIXELS, array("uint8", [6], PIXELS)],
    }.items():
        yield Case(name, "media_id", {"media": content})
    for name, options in {
        "empty options": {},
        "null options": None,
        "2 frames a second": {"fps": 2},
        "2.0 frames a second": {"fps": 2.0},
        "nested options": {"size": {"width": 448, "crop": None}, "do_resize": True, "a": ["é"]},
    }.items():
        yield Case(name, "media_id", {"media": PIXELS, "options": options})


def adapters():
    provenance = (
        '"auto_mapping": null, "base_model_name_or_path": "/a", "inference_mode": true, '
        '"peft_version": "0.18", "revision": "main"'
    )
    ignored = {"README.md": "text", "training_args.bin": b"\1", "adapter_model/copy.bin": b"\2"}
    more = {"adapter_model-2.bin": b"", "new_embeddings.safetensors": b"\3"}
    reordered = '{"target_modules":["v_proj","q_proj"],"lora_alpha":16,"r":8}\n'
    for name, given in {
        "a LoRA": folder(),
        "its settings in another order": folder(reordered),
        "its provenance": folder(f"{{{provenance}, {SETTINGS[1:]}"),
        "other files and a subfolder": folder(files=WEIGHTS | ignored),
        "other weights": folder(files={"adapter_model.safetensors": b"\1weights"}),
        "its weights under another name": folder(files={"adapter_model.bin": b"\0weights"}),
        "more files of weights": folder(files=WEIGHTS | more),
        "alpha as a float": folder(SETTINGS.replace("16", "16.0")),
        "no settings": folder("{}"),
        "a null, and provenance further down": folder('{"a": null, "b": {"revision": "x"}}'),
        "modules as a pattern": folder('{"target_modules": "v|q", "exclude_modules": null}'),
        "modules by code point": folder(
            '{"exclude_modules": ["😀", "\uff5e", "b", "aa", "b", "B"]}'
        ),
        "a list that is not sorted": folder('{"modules_to_save": ["b", "a"]}'),
    }.items():
        yield Case(name, "adapter_digest", given)
    for name, settings in {
        "a name twice": '{"r": 4, "r": 8}',
        "an infinity": '{"r": Infinity}',
        "a byte order mark": "\ufeff" + SETTINGS,
        "settings in UTF-16": SETTINGS.encode("utf-16-le"),
        "modules that are numbers": '{"target_modules": [9, 10]}',
    }.items():
        yield Case(name, "adapter_digest", folder(settings), "lenient")


def cases():
    return [*media(), *adapters()]


def refusals():
    yield Refusal("media-kind", "a path", "media_id", {"media": "a.png"}, {"media": b"a.png"})
    yield Refusal("media-kind", "a list in a list", "media_id", {"media": [[]]}, {"media": []})
    yield Refusal("media-kind", "null as media", "media_id", {"media": None}, {"media": b""})
    for rule, name, refused, accepted in [
        ("media-options", "a list", [], {}),
        ("nan", "NaN", {"fps": float("nan")}, {"fps": None}),
        ("depth", "32 deep", {"a": nest(31)}, {"a": nest(30)}),
    ]:
        inputs = ({"media": PIXELS, "options": options} for options in (refused, accepted))
        yield Refusal(rule, f"options: {name}", "media_id", *inputs)

    def deep(depth):
        return folder(f'{{"a": {"[" * (depth - 1)}{"]" * (depth - 1)}}}')

    for rule, name, refused, accepted in [
        ("adapter-files", "no settings", {"files": WEIGHTS}, folder()),
        ("adapter-files", "only embeddings", folder(files={"new_embeddings.bin": b""}), folder()),
        (
            "adapter-files",
            "weights in a subfolder",
            folder(files={"adapter_model/a": b""}),
            folder(),
        ),
        ("adapter-settings", "no JSON", folder("{"), folder("{}")),
        ("adapter-settings", "no object", folder("[]"), folder("{}")),
        ("nan", "NaN", folder('{"r": NaN}'), folder('{"r": "NaN"}')),
        ("integer", "2^63", folder(f'{{"r": {2**63}}}'), folder(f'{{"r": {2**63 - 1}}}')),
        ("depth", "32 deep", deep(32), deep(31)),
    ]:
        yield Refusal(rule, f"a LoRA's folder: {name}", "adapter_digest", refused, accepted)
