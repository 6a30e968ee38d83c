"""Which weights a model's name stands for."""

import hashlib
import importlib
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from keyengine.errors import ConfigError, quote

_COMMIT = re.compile(r"[0-9a-f]{40}")
_MOVING = re.compile(r"main|master|trunk|head|latest|(refs|heads|origin)/.*", re.IGNORECASE)
_SNAPSHOT = re.compile(r"(?:.*/)?models--([^/]+)/snapshots/([0-9a-f]{40})/?")
_MODEL_FILES = (".bin", ".gguf", ".json", ".pt", ".pth", ".py", ".safetensors", ".tensors")
_SAMPLES = 16
_SAMPLE_BYTES = 4096


class Checkpoint(NamedTuple):
    """What an engine knows of the weights that it loads."""

    model: str
    commit: str | None = None  # certain, so the operator cannot name another
    infer: Callable[[], str | None] = lambda: None  # asked only if nobody names a revision

    def revision(self, stated: str | None = None) -> str:
        """The engine's commit, or else the operator's word, or else what can be inferred.

        A word such as "main" counts as none: only the engine can tell what it stands for now.
        """
        label = None if is_moving(stated) else stated
        revision = self.commit or label or self.infer()
        if not revision:
            refuse_moving(stated)
            raise unnamed_weights(self.model)
        return revision


def unnamed_weights(model: str) -> ConfigError:
    return ConfigError(
        f"nothing tells which weights {model!r} holds, so new ones would be served the KV of the "
        "old; set 'revision' in the keyengine config, and change it with the weights"
    )


def is_moving(stated: object) -> bool:
    """Any label of the operator's names a version, except one that is known to follow the last."""
    return isinstance(stated, str) and _MOVING.fullmatch(stated.strip()) is not None


def refuse_moving(stated: object) -> None:
    if is_moving(stated):
        raise ConfigError(
            f"the keyengine config sets revision to {quote(stated)}, which stays the same when the "
            "weights change, and nothing tells which they are now; set 'revision' to their "
            "commit, or to a label that you change with them"
        )


def first_commit(*candidates: str | None) -> str | None:
    """The first that is a commit's hash, and not a branch or a tag, which can move."""
    return next((str(each) for each in candidates if each and _COMMIT.fullmatch(each)), None)


def hub_checkpoint(model: str, revision: str | None) -> Checkpoint:
    """For an engine that tells only the revision that it was asked for."""
    return Checkpoint(model, infer=lambda: resolve_commit(model, revision))


def hub_snapshot(folder: str) -> Checkpoint | None:
    """The repository and commit whose folder in the hub's cache this is."""
    found = _SNAPSHOT.fullmatch(folder)
    return None if found is None else Checkpoint(found[1].replace("--", "/"), found[2])


def under_hub_name(checkpoint: Checkpoint, stated_revision: object) -> Checkpoint:
    """A folder of the hub's cache stands for its repository, unless the operator labels it."""
    snapshot = hub_snapshot(checkpoint.model)
    if snapshot and (stated_revision in (None, snapshot.commit) or is_moving(stated_revision)):
        # Not certain, since the operator may have named this folder as any other.
        return Checkpoint(snapshot.model, infer=lambda: snapshot.commit)
    return checkpoint


def resolve_commit(model: str, revision: str | None) -> str | None:
    """The commit that `revision` stands for in the local hub cache. None stands for main."""
    if commit := first_commit(getattr(revision, "resolved", None), revision):
        return commit
    if os.path.exists(model):  # engines prefer a folder to a repository of the same name
        return None
    config_file = cached_file(model, "config.json", revision)
    return None if config_file is None else first_commit(config_file.parent.name)


def draft_weights(model: str | os.PathLike[str], revision: str | None = None) -> str:
    """Names a draft model, of which the operator's `revision` says nothing."""
    source = os.fspath(model)
    if os.path.exists(source):
        return content_digest(Path(source))
    if commit := resolve_commit(source, revision):
        return f"{source}@{commit}"
    raise ConfigError(
        f"nothing tells which weights the draft model {source!r} holds, so new ones would be "
        "served the KV of the old; give the engine its commit as the draft's revision, or "
        "download it and give its folder"
    )


def cached_snapshots(repository: str) -> list[Path]:
    """The folder of each commit whose config is in the local hub cache."""
    try:
        cache = importlib.import_module("huggingface_hub.constants").HF_HUB_CACHE
        snapshots = Path(cache, f"models--{repository.replace('/', '--')}", "snapshots")
        return sorted(config.parent for config in snapshots.glob("*/config.json"))
    except (ImportError, OSError, ValueError):  # no hub client, or no repository's name
        return []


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
        for path in _model_files(source):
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


def content_digest(source: Path) -> str:
    """Reads all of a file, or of a folder's model files, so that all copies share."""
    digests = {}
    try:
        for path in _model_files(source):
            with path.open("rb") as stream:
                name = "" if path == source else path.name
                digests[name] = hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise ConfigError(
            f"cannot read {str(source)!r}, which the KV depends on: {error}"
        ) from None
    if not digests:
        raise ConfigError(
            f"the KV depends on {str(source)!r}, and no model file is there; give the file, or the "
            "folder that holds the weights"
        )
    return f"sha256:{hashlib.sha256(json.dumps(digests).encode()).hexdigest()[:32]}"


def _model_files(source: Path) -> list[Path]:
    if not source.is_dir():
        return [source] if source.is_file() else []
    return sorted(
        path for path in source.iterdir() if path.suffix in _MODEL_FILES and path.is_file()
    )
