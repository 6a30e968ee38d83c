"""Where a Hugging Face config came from, and how it differs from the file there.

A config records its repository's name, and since transformers 5 no longer its commit.
"""

import logging
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from keyengine.adapters.common import hf_config as hf
from keyengine.adapters.common.config_file import Edits, compare, origin_of, read_config
from keyengine.adapters.common.revision import Checkpoint, cached_snapshots, first_commit
from keyengine.errors import ConfigError

_logger = logging.getLogger("keyengine")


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
    written = read_config(snapshot / "config.json")
    return version in (None, running, written.get("transformers_version"))


def edits(hf_config: Any, model: str, revision: str | None) -> Edits:
    """The fields that differ from the checkpoint's own config, if that can be found."""
    if comparison := compare(hf_config, origin_of(hf_config, model, revision)):
        return comparison.edits
    if source := hf.as_mapping(hf_config).get("_name_or_path"):
        _logger.warning(
            "the config.json of %r is not at hand, so keyengine cannot tell whether the config "
            "was changed after it was loaded; put any such change under [namespace]",
            source,
        )
    return {}
