"""Content identities: ids that engines and routers agree on, since the content decides them."""

import hashlib
import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from keyengine.errors import RequestError, quote
from keyengine.request import values
from keyengine.request.arrays import read_array

_EXIF_ORIENTATION = 0x0112
# Their further pictures are previews, depth maps and gain maps, which no model is shown.
_PHOTOS_WITH_EXTRAS = ("HEIF", "MPO")
_LORA_CONFIG = "adapter_config.json"
_WEIGHT_PREFIXES = ("adapter_model", "new_embeddings")
# Where and with what the adapter was saved. The base model is in the namespace.
_PROVENANCE = (
    "auto_mapping",
    "base_model_name_or_path",
    "inference_mode",
    "peft_version",
    "revision",
)
# PEFT holds these as sets, so their order in the file differs from run to run.
_UNORDERED = ("target_modules", "exclude_modules")


def media_id(media: Any, *, options: Mapping[str, values.Value] | None = None) -> str:
    """An identifier for encoded bytes, a PIL image, an array, a tensor, or a list of those.

    `options` is whatever else changes what the model sees: a frame rate, a sampling rate, a
    resize or a crop.
    """
    if options is not None and not isinstance(options, Mapping):
        raise RequestError(f"options is of type {type(options).__name__}; pass a mapping")
    frames = media if isinstance(media, list | tuple) else None
    content = _describe(media) if frames is None else ["frames", list(map(_describe, frames))]
    preimage = values.encode(["keyengine/2/media", content, options or {}], "options")
    return f"media:{hashlib.sha256(preimage).hexdigest()}"


def _describe(media: Any) -> list[Any]:
    if isinstance(media, bytes | bytearray):
        return ["bytes", hashlib.sha256(media).digest()]
    pillow = sys.modules.get("PIL.Image")
    if pillow is not None and isinstance(media, pillow.Image):
        try:
            return _describe_image(media)
        except RequestError:
            raise
        except Exception as error:  # Pillow's decoders raise many kinds
            raise RequestError(f"media is an image that cannot be decoded: {error}") from error
    if isinstance(media, str | os.PathLike):
        raise RequestError("media is a path or a URL, whose content can change; pass its bytes")
    dtype, shape, data = read_array(media, "media")
    return ["array", dtype, shape, hashlib.sha256(data).digest()]


def _describe_image(image: Any) -> list[Any]:
    if getattr(image, "is_animated", False) and image.format not in _PHOTOS_WITH_EXTRAS:
        raise RequestError("media is an image of several frames; pass its bytes, or a frame list")
    pixels = hashlib.sha256(image.tobytes()).digest()
    palette = bytes(image.getpalette("RGBA") or ()) if image.mode in ("P", "PA") else None
    # Image processors apply both of these before the model sees a pixel.
    transparency = image.info.get("transparency")
    orientation = _orientation(image)
    return ["image", image.mode, image.size, palette, transparency, orientation, pixels]


def _orientation(image: Any) -> Any:
    try:
        orientation = image.getexif().get(_EXIF_ORIENTATION, 1)
    except Exception:
        return 1  # no processor can turn an image by a block that it cannot read
    try:
        values.encode(orientation)
    except RequestError:
        return repr(orientation)  # some cameras write a fraction
    return orientation


def lora_files(folder: str | os.PathLike[str]) -> list[Path]:
    """The files of a PEFT adapter that decide its KV: its config, then its weights by name."""
    return [Path(folder, name) for name in lora_file_names(folder)]


def lora_file_names(folder: str | os.PathLike[str]) -> list[str]:
    with os.scandir(folder) as entries:
        # Some trainers keep a second copy in a subfolder, which no engine reads.
        names = [
            entry.name
            for entry in entries
            if entry.name.startswith(_WEIGHT_PREFIXES) and entry.is_file()
        ]
    names.sort()
    if not names or not names[0].startswith("adapter_model"):  # which sorts first
        raise FileNotFoundError("it holds no adapter_model file")
    return [_LORA_CONFIG, *names]


def adapter_digest(folder: str | os.PathLike[str]) -> str:
    """The digest of a PEFT adapter's settings and weights, wherever the folder lies."""
    if not isinstance(folder, str | os.PathLike):
        raise RequestError(f"the adapter's folder is {quote(folder)}; pass its path")
    try:
        config_file, *weight_files = lora_files(folder)
        settings = json.loads(config_file.read_bytes())
        weights = {path.name: _file_digest(path) for path in weight_files}
        if not isinstance(settings, dict):
            raise ValueError(f"{_LORA_CONFIG} is not a JSON object")
    except (OSError, ValueError, RecursionError) as error:
        raise RequestError(
            f"cannot digest the adapter {os.fspath(folder)!r}: {error}; pass a PEFT folder with "
            f"{_LORA_CONFIG} and adapter_model.safetensors",
            reason="adapter_unreadable",
        ) from error
    for name in _PROVENANCE:
        settings.pop(name, None)
    for name in _UNORDERED:
        if isinstance(settings.get(name), list):
            settings[name].sort(key=str)
    preimage = values.encode(["keyengine/2/adapter", settings, weights], _LORA_CONFIG)
    return hashlib.sha256(preimage).hexdigest()


def _file_digest(path: Path) -> bytes:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()
