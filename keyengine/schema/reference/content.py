"""`media_id` and `adapter_digest`, from docs/spec/content.md.

Media and folders are in the shapes that docs/vectors/README.md gives.
"""

import json
from typing import Any

from keyengine.schema.reference.values import Refused, encode, is_list, require, sha256

PROVENANCE = [
    "auto_mapping",
    "base_model_name_or_path",
    "inference_mode",
    "peft_version",
    "revision",
]


def media_id(media: Any, options: Any = None) -> str:
    require(options is None or isinstance(options, dict), "media-options")
    content = ["frames", list(map(content_of, media))] if is_list(media) else content_of(media)
    return "media:" + sha256(encode(["keyengine/2/media", content, options or {}])).hex()


def content_of(media: Any) -> list[Any]:
    match media:
        case bytes():
            return ["bytes", sha256(media)]
        case {"array": array}:
            return ["array", array["dtype"], array["shape"], sha256(array["data"])]
        case {"image": image}:
            parts = ["mode", "size", "palette", "transparency", "orientation"]
            return ["image", *(image[name] for name in parts), sha256(image["pixels"])]
    raise Refused("media-kind")


def adapter_digest(files: dict[str, bytes]) -> str:
    weights = {
        name: sha256(data)
        for name, data in files.items()
        if name.startswith(("adapter_model", "new_embeddings")) and "/" not in name
    }
    require(any(name.startswith("adapter_model") for name in weights), "adapter-files")
    require("adapter_config.json" in files, "adapter-files")
    try:
        given = json.loads(files["adapter_config.json"])
    except ValueError:
        raise Refused("adapter-settings") from None
    require(isinstance(given, dict), "adapter-settings")
    settings = {name: value for name, value in given.items() if name not in PROVENANCE}
    for name in ("target_modules", "exclude_modules"):
        if is_list(settings.get(name)):
            settings[name] = sorted(settings[name], key=str)
    return sha256(encode(["keyengine/2/adapter", settings, weights])).hex()
