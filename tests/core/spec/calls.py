"""The calls of docs/vectors/README.md, made on the reference and on the library."""

import io
import json
import tempfile
from pathlib import Path

import numpy
from msgspec.structs import asdict
from PIL import Image

import keyengine
from core.strategies import as_rows
from keyengine import CacheEngineKey, ExtraKey, KeyEngine, PromptEmbeds
from keyengine.logs import read_log
from keyengine.logs.requests import REQUEST_FIELDS, read_request
from keyengine.schema import reference

EXIF_ORIENTATION = 0x0112


def file_bytes(files):
    return {path: data.encode() if isinstance(data, str) else data for path, data in files.items()}


class Reference:
    def keys(self, config, request=None, line=None, embed_rows=None, plugin_keys=()):
        record = request if line is None else reference.parse_line(line)
        return reference.keys(config, record | {"embed_rows": embed_rows}, plugin_keys)

    def names(self, **given):
        return reference.stored_names(**given)

    def parse(self, text):
        return reference.parse_key(text)

    def media_id(self, **given):
        return reference.media_id(**given)

    def adapter_digest(self, files):
        return reference.adapter_digest(file_bytes(files))


class Steering:
    name = "steering"
    covers = ()

    def __init__(self, keys):
        self._keys = keys

    def extra_keys(self, request):
        return [ExtraKey(*key) for _, *key in self._keys]


class Library:
    """Reads a request from a line if `as_lines` and JSON can hold it, and else from its values."""

    def __init__(self, as_lines):
        self._as_lines = as_lines

    def keys(self, config, request=None, line=None, embed_rows=None, plugin_keys=()):
        engine = KeyEngine(config, plugins=[Steering(plugin_keys)] if plugin_keys else [])
        built = self._request(request) if line is None else from_line(line)
        if embed_rows is not None:
            digests = [row and row_digest(*row) for row in embed_rows]
            built = built.replace(prompt_embeds=PromptEmbeds(digests))
        # A tracker is the other way to keys, so it must refuse the same.
        return as_rows(engine.track(built).keys if self._as_lines else engine.keys(built))

    def names(self, config, request, shard=None, all_shards=False):
        engine = KeyEngine(config)
        keys = engine.keys(self._request(request)).for_shard(**(shard or {}))
        return engine.stored_names(keys, all_shards=all_shards)

    def parse(self, text):
        key = CacheEngineKey.parse(text)
        return asdict(key.scope) | {"digest": key.digest.hex()}

    def media_id(self, media, options=None):
        return keyengine.media_id(as_media(media), options=options)

    def adapter_digest(self, files):
        with tempfile.TemporaryDirectory() as folder:
            for name, data in file_bytes(files).items():
                Path(folder, name).parent.mkdir(exist_ok=True)
                Path(folder, name).write_bytes(data)
            return keyengine.adapter_digest(folder)

    def _request(self, record):
        if self._as_lines and (line := as_line(record)):
            return from_line(line)
        # Only the reader of lines looks at the fields that are not a request's.
        others = {name: value for name, value in record.items() if name not in REQUEST_FIELDS}
        if others:
            from_line(json.dumps(others | {"tokens": []}))
        return read_request(record, ())


def as_line(record):
    try:
        return json.dumps(record, allow_nan=False)
    except (TypeError, ValueError):
        return None


def from_line(line):
    entries = read_log(io.BytesIO(line.encode(errors="surrogateescape")))
    [request] = [entry.request for entry in entries]
    return request


def as_array(dtype, shape, data):
    if dtype != "bfloat16":
        return numpy.frombuffer(data, numpy.dtype(dtype).newbyteorder("<")).reshape(shape)
    import torch

    return torch.frombuffer(bytearray(data), dtype=torch.bfloat16).reshape(shape)


def row_digest(dtype, hidden_size, data):
    [digest] = PromptEmbeds.from_array(as_array(dtype, (1, hidden_size), data)).rows
    return digest


def as_image(mode, size, pixels, palette, transparency, orientation):
    image = Image.frombytes(mode, tuple(size), pixels)
    if palette is not None:
        image.putpalette(palette, "RGBA")
    if transparency is not None:
        image.info["transparency"] = transparency
    if orientation != 1:
        image.getexif()[EXIF_ORIENTATION] = orientation
    return image


def as_media(media):
    match media:
        case list():
            return list(map(as_media, media))
        case {"array": parts}:
            return as_array(**parts)
        case {"image": parts}:
            return as_image(**parts)
    return media
