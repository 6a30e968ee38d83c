"""Where a Hugging Face config came from, and how it differs from the file there.

A config records its repository's name, and since transformers 5 no longer its commit.
"""

import contextlib
import importlib
import json
import logging
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeGuard

from keyengine.adapters.common import hf_config as hf
from keyengine.adapters.common.revision import (
    Checkpoint,
    cached_snapshots,
    first_commit,
    resolve_commit,
)
from keyengine.adapters.common.spelling import AS_TABLES
from keyengine.errors import ConfigError

_logger = logging.getLogger("keyengine")
# The name of each field on the way down from the top, and the field's value.
Edits = dict[tuple[str, ...], Any]


def checkpoint_of(hf_config: Any, name: str) -> Checkpoint:
    return Checkpoint(name, infer=lambda: _loaded_commit(hf_config, name))


def _loaded_commit(hf_config: Any, name: str) -> str | None:
    if os.path.exists(name):
        return None
    if commit := first_commit(getattr(hf_config, "_commit_hash", None)):
        return commit
    snapshots = cached_snapshots(name)
    if len(snapshots) > 1:
        raise ConfigError(
            f"the hub cache holds {len(snapshots)} commits of {name!r}, and a config does not tell "
            "which it was loaded from; set 'revision' in the keyengine config to that commit"
        )
    return first_commit(*(each.name for each in snapshots if _may_be_from(hf_config, each)))


def _may_be_from(hf_config: Any, snapshot: Path) -> bool:
    """An older fine-tune's config.json names the model that it started from."""
    if isinstance(hf_config, Mapping):
        version = hf_config.get("transformers_version")
    else:
        version = getattr(hf_config, "transformers_version", None)
    running = getattr(sys.modules.get("transformers"), "__version__", None)  # `to_dict` gives this
    return version in (None, running, _read(snapshot / "config.json").get("transformers_version"))


def edits(hf_config: Any, model: str, revision: str | None) -> Edits:
    """The fields that differ from the checkpoint's own config, if that can be found."""
    given = AS_TABLES.plain(hf.as_mapping(hf_config))
    source = given.get("_name_or_path") or model
    folder = _folder(source, getattr(hf_config, "_commit_hash", None) or revision)
    originals = () if folder is None else _originals(hf_config, folder)
    found = [dict(_differences(given, AS_TABLES.plain(each), ())) for each in originals]
    if not found and given.get("_name_or_path"):
        _logger.warning(
            "the config.json of %r is not at hand, so keyengine cannot tell whether the config "
            "was changed after it was loaded; put any such change under [namespace]",
            source,
        )
    return min(found, key=len, default={})


def _folder(source: str, revision: str | None) -> Path | None:
    """An operator's label tells no commit. Any one will do, if all configs are compared with it."""
    if os.path.exists(source):
        return Path(source)
    snapshots = {folder.name: folder for folder in cached_snapshots(source)}
    commits = [resolve_commit(source, revision), resolve_commit(source, None), *snapshots]
    return next((snapshots[commit] for commit in commits if commit in snapshots), None)


def _originals(hf_config: Any, source: Path) -> Iterator[Mapping[str, Any]]:
    """The file's config in each form that the caller's may have: loading fills in defaults."""
    file = source / "config.json" if source.is_dir() else source
    if not file.exists():
        return
    as_written = _read(file)
    yield as_written
    if not isinstance(hf_config, Mapping) or as_written != hf_config:
        # A class may reject the file in any way. The comparison with it as written then stands.
        with contextlib.suppress(Exception):
            yield _load(hf_config, source).to_dict()


def _load(hf_config: Any, source: Path) -> Any:
    if hasattr(hf_config, "from_pretrained"):
        return type(hf_config).from_pretrained(source)
    auto_config = importlib.import_module("transformers").AutoConfig
    return auto_config.from_pretrained(source, trust_remote_code=False)


def _read(file: Path) -> Mapping[str, Any]:
    try:
        return hf.as_mapping(json.loads(file.read_bytes()))
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"cannot read {str(file)!r}, to compare the model's config with it: {error}"
        ) from None


def _differences(
    given: Mapping[str, Any], original: Mapping[str, Any], path: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name in sorted(given.keys() | original.keys()):
        value = given.get(name)
        was = original.get(name)
        if _is_section(value, name) and _is_section(was, name):
            yield from _differences(value, was, (*path, name))
        elif value != was:
            yield (*path, name), value


def _is_section(value: Any, name: str) -> TypeGuard[Mapping[str, Any]]:
    if not isinstance(value, Mapping) or name in ("quantization_config", "per_layer_config"):
        return False
    return "model_type" in value or name.endswith("_config")
