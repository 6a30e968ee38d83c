"""Which weights a vLLM engine loads, for its model and for its draft."""

import glob
import hashlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from keyengine.adapters.common.revision import (
    Checkpoint,
    draft_weights,
    fingerprint,
    first_commit,
    hub_snapshot,
    is_moving,
    resolve_commit,
    under_hub_name,
)
from keyengine.adapters.common.spelling import AS_TEXT, those_set
from keyengine.errors import ConfigError, quote

# These read the files that the checkpoint's own format and quantization call for.
_USUAL_LOADERS = {
    *("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer"),
    *("bitsandbytes", "gguf", "dummy"),
}
# These read other files of the same checkpoint. Any further loader finds its weights elsewhere.
_OTHER_FILES = {
    "mistral": "mistral",
    "npcache": "pt",
    "pt": "pt",
    "runai_streamer_sharded": "sharded_state",
    "sharded_state": "sharded_state",
}
_DRAFTS_WITHOUT_KV = ("ngram", "ngram_gpu", "suffix")


def target_checkpoint(vllm_config: Any, stated: Mapping[str, Any]) -> Checkpoint:
    """`stated` holds the operator's settings."""
    model = vllm_config.model_config
    load = vllm_config.load_config
    if _loads_from_elsewhere(load):
        return Checkpoint(_source(model), infer=lambda: _fingerprint_elsewhere(load))
    # Offline, vLLM replaces a repository's name by its folder in the hub's cache.
    return under_hub_name(_checkpoint(model), stated.get("revision"))


def weight_files(load: Any) -> str | None:
    """Which files of the checkpoint are read, unless they are the usual ones."""
    return _OTHER_FILES.get(_loader(load))


def has_draft_kv(speculation: Any) -> bool:
    """A draft model's layers are stored with the target's. N-gram drafting has none."""
    return bool(
        speculation
        and speculation.draft_model_config
        and speculation.method not in _DRAFTS_WITHOUT_KV
    )


def draft_entry(vllm_config: Any, target: Checkpoint, stated: Mapping[str, Any]) -> dict[str, Any]:
    speculation = vllm_config.speculative_config
    if not has_draft_kv(speculation):
        return {}
    draft = speculation.draft_model_config
    load = getattr(speculation, "draft_load_config", None)
    if load is not None and _loads_from_elsewhere(load):
        raise ConfigError(
            f"the loader {quote(_loader(load))} does not read the draft model's own folder, so "
            "nothing tells which weights it holds; remove draft_load_config"
        )
    return those_set(
        method=speculation.method,
        **_draft_name(draft, vllm_config.model_config, target, stated),
        quantization=draft.quantization,
        weight_files=load and weight_files(load),
        dummy_weights=load and _loader(load) == "dummy",
        # This method has no weights. Its config lists the layers whose output it stores.
        layers=speculation.method == "extract_hidden_states" and settings_digest(draft),
    )


def code_commit(model: Any) -> str | None:
    """A branch of the model's own code can move like a branch of its weights."""
    revision: str | None = model.code_revision
    if not revision or not getattr(model, "trust_remote_code", False):
        return revision
    commit = resolve_commit(model.model, revision)
    if commit is None:
        raise ConfigError(
            f"--code-revision is {quote(revision)}, which can move to other code; give its commit"
        )
    return commit


def settings_digest(model: Any) -> str:
    """Names a Hugging Face config by what it holds, wherever it came from."""
    settings = model.hf_config.to_dict()
    for provenance in ("_name_or_path", "transformers_version"):
        settings.pop(provenance, None)
    return hashlib.sha256(AS_TEXT.text(settings).encode()).hexdigest()


def _draft_name(
    draft: Any, target_model: Any, target: Checkpoint, stated: Mapping[str, Any]
) -> dict[str, str]:
    own = _checkpoint(draft)
    is_target_named = "revision" in stated and not is_moving(stated["revision"])
    if own.commit is None and own.model in (target_model.model, _source(target_model)):
        model = stated.get("model", target.model)
        return {"model": model, "revision": target.revision(stated.get("revision"))}
    own = hub_snapshot(own.model) or own
    if own.commit or (os.path.exists(own.model) and not is_target_named):
        return {"model": own.model, "revision": own.revision()}
    # Copies of a named checkpoint are meant to share, so the draft's path and age must not count.
    return {"weights": draft_weights(own.model, draft.revision)}


def _source(model: Any) -> str:
    """For object storage, `model.model` is a local folder that holds no weights."""
    return str(getattr(model, "model_weights", None) or model.model)


def _checkpoint(model: Any) -> Checkpoint:
    source = _source(model)
    if os.path.exists(source):
        return Checkpoint(source, infer=lambda: fingerprint(Path(source)))
    if model.hf_config_path:  # the config's commit is then another repository's
        return Checkpoint(source, resolve_commit(source, model.revision))
    commit = first_commit(
        getattr(model.revision, "resolved", None),
        getattr(model.hf_config, "_commit_hash", None),
        model.revision,
    )
    return Checkpoint(source, commit)


def _loader(load: Any) -> str:
    return str(load.load_format).lower()


def _loads_from_elsewhere(load: Any) -> bool:
    return _loader(load) not in _USUAL_LOADERS and _loader(load) not in _OTHER_FILES


def _fingerprint_elsewhere(load: Any) -> str:
    files = (
        _tensorizer_files(load.model_loader_extra_config) if _loader(load) == "tensorizer" else []
    )
    if not files:
        raise ConfigError(
            f"the loader {quote(_loader(load))} takes weights from a place that the model's name "
            "does not tell, so new ones would be served the KV of the old; set 'revision' in the "
            "keyengine config, and change it with the weights"
        )
    fingerprints = " ".join(fingerprint(Path(file)) for file in files)
    return f"files:{hashlib.sha256(fingerprints.encode()).hexdigest()[:32]}"


def _tensorizer_files(extra: Mapping[str, Any]) -> list[str]:
    """Empty if they are not on this host."""
    given = {**extra, **extra.get("tensorizer_config", {})}
    uri = given.get("tensorizer_uri") or f"{given.get('tensorizer_dir')}/model.tensors"
    each_rank = re.sub(r"%0[0-9]d", "[0-9]*", glob.escape(str(uri)))
    return sorted(glob.glob(each_rank))
