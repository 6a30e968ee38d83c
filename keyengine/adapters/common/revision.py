"""Which weights a model's name stands for."""

import hashlib
import importlib
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from keyengine.errors import ConfigError

_COMMIT = re.compile(r"[0-9a-f]{40}")
_MODEL_FILES = (".bin", ".gguf", ".json", ".pt", ".pth", ".py", ".safetensors", ".tensors")
_SAMPLES = 16
_SAMPLE_BYTES = 4096


class Checkpoint(NamedTuple):
    """What an engine knows of the weights that it loads."""

    model: str
    commit: str | None = None  # certain, so the operator cannot name another
    infer: Callable[[], str | None] = lambda: None  # asked only if nobody names a revision

    def revision(self, stated: str | None = None) -> str:
        """The engine's commit, or else the operator's word, or else what can be inferred."""
        revision = self.commit or stated or self.infer()
        if not revision:
            raise unnamed_weights(self.model)
        return revision


def unnamed_weights(model: str) -> ConfigError:
    return ConfigError(
        f"nothing tells which weights {model!r} holds, so new ones would be served the KV of the "
        "old; set 'revision' in the keyengine config, and change it with the weights"
    )


def first_commit(*candidates: str | None) -> str | None:
    """The first that is a commit's hash, and not a branch or a tag, which can move."""
    return next((str(each) for each in candidates if each and _COMMIT.fullmatch(each)), None)


def hub_checkpoint(model: str, revision: str | None) -> Checkpoint:
    """For an engine that tells only the revision that it was asked for."""
    return Checkpoint(model, infer=lambda: _cached_commit(model, revision) or revision)


def _cached_commit(model: str, revision: str | None) -> str | None:
    config_file = cached_file(model, "config.json", revision)
    return None if config_file is None else config_file.parent.name


def cached_file(repository: str, name: str, revision: str | None = None) -> Path | None:
    """A file of the local hub cache. Its folder is named after its commit."""
    try:
        hub = importlib.import_module("huggingface_hub")
        found = hub.try_to_load_from_cache(repository, name, revision=revision)
    except (ImportError, OSError, ValueError):  # no hub client, or no repository's name
        return None
    return Path(found) if isinstance(found, str) else None


def fingerprint(source: Path) -> str:
    """Changes when a local checkpoint is rewritten, with no need to read all of it."""
    digest = hashlib.sha256()
    try:
        files = sorted(source.iterdir()) if source.is_dir() else [source]
        for path in files:
            if path.is_file() and (path == source or path.suffix in _MODEL_FILES):
                status = path.stat()
                digest.update(json.dumps([path.name, status.st_size, status.st_mtime_ns]).encode())
                # Images and package stores give every file the same time.
                with path.open("rb") as stream:
                    for sample in range(_SAMPLES):
                        stream.seek(status.st_size * sample // _SAMPLES)
                        digest.update(stream.read(_SAMPLE_BYTES))
    except OSError as error:
        raise ConfigError(
            f"cannot read the checkpoint {str(source)!r}: {error}; set revision in the keyengine "
            "config"
        ) from None
    return f"files:{digest.hexdigest()[:32]}"
