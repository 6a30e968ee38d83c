"""A checkpoint's config.json, and how a config in memory differs from it."""

import contextlib
import importlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeGuard

from keyengine.adapters.common import hf_config as hf
from keyengine.adapters.common.revision import cached_snapshots, resolve_commit
from keyengine.adapters.common.spelling import AS_TABLES
from keyengine.errors import ConfigError

# The name of each field on the way down from the top, and the field's value.
Edits: TypeAlias = dict[tuple[str, ...], Any]


class Comparison(NamedTuple):
    written: Mapping[str, Any]  # the file's content
    original: Mapping[str, Any]  # the same in the config's own form: loading fills in defaults
    edits: Edits


def find_folder(source: str, revision: str | None) -> Path | None:
    """An operator's label tells no commit. Any one will do, if all configs are compared with it."""
    if os.path.exists(source):
        return Path(source)
    snapshots = {folder.name: folder for folder in cached_snapshots(source)}
    commits = [resolve_commit(source, revision), resolve_commit(source, None), *snapshots]
    return next((snapshots[commit] for commit in commits if commit in snapshots), None)


def origin_of(hf_config: Any, model: str, revision: str | None) -> Path | None:
    """Where a config says that it came from, or else where `model` lies."""
    source = hf.as_mapping(hf_config).get("_name_or_path") or model
    return find_folder(str(source), getattr(hf_config, "_commit_hash", None) or revision)


def compare(hf_config: Any, source: Path | None) -> Comparison | None:
    """`source` is a config's file or its folder. None if there is no such file."""
    if source is None:
        return None
    file = source / "config.json" if source.is_dir() else source
    if not file.exists():
        return None
    written = read_config(file)
    given = AS_TABLES.plain(hf.as_mapping(hf_config))
    comparisons = [
        Comparison(written, original, dict(_differences(given, original, ())))
        for original in map(AS_TABLES.plain, _forms(written, hf_config, source))
    ]
    return min(comparisons, key=lambda comparison: len(comparison.edits))


def read_config(file: Path) -> Mapping[str, Any]:
    try:
        return hf.as_mapping(json.loads(file.read_bytes()))
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"cannot read {str(file)!r}, to compare the model's config with it: {error}"
        ) from None


def is_section(value: Any, name: str) -> TypeGuard[Mapping[str, Any]]:
    """Whether a field holds the config of a part of the model, and not one setting's table."""
    if not isinstance(value, Mapping) or name in ("quantization_config", "per_layer_config"):
        return False
    return "model_type" in value or name.endswith("_config")


def _forms(written: Mapping[str, Any], hf_config: Any, source: Path) -> Iterator[Mapping[str, Any]]:
    """The file's config in each form that the caller's may have."""
    yield written
    if not isinstance(hf_config, Mapping) or written != hf_config:
        # A class may reject the file in any way. The comparison with it as written then stands.
        with contextlib.suppress(Exception):
            yield _load(hf_config, source).to_dict()


def _load(hf_config: Any, source: Path) -> Any:
    if hasattr(hf_config, "from_pretrained"):
        return type(hf_config).from_pretrained(source)
    auto_config = importlib.import_module("transformers").AutoConfig
    return auto_config.from_pretrained(source, trust_remote_code=False)


def _differences(
    given: Mapping[str, Any], original: Mapping[str, Any], path: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name in sorted(given.keys() | original.keys()):
        value = given.get(name)
        was = original.get(name)
        if is_section(value, name) and is_section(was, name):
            yield from _differences(value, was, (*path, name))
        elif value != was:
            yield (*path, name), value
