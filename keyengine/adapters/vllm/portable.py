"""What the portable namespace covers of a vLLM engine's own entries."""

import os
from collections.abc import Mapping
from typing import Any

from keyengine.adapters.common.config_file import find_folder
from keyengine.adapters.common.namespace import NamespaceBuilder
from keyengine.adapters.common.portable import describe
from keyengine.adapters.common.revision import Checkpoint


def make_portable(builder: NamespaceBuilder, vllm_config: Any, target: Checkpoint) -> None:
    model = vllm_config.model_config
    source = model.hf_config_path or model.model
    folder = (
        None if os.path.isfile(source) else find_folder(source, target.commit or model.revision)
    )
    is_table = isinstance(model.hf_overrides, Mapping)  # a function keeps its own entry
    shared = describe(model.hf_config, folder, model.hf_overrides if is_table else {})
    # On a CPU, vLLM quantizes the activations too where a checkpoint does not ask for it.
    is_on_cpu = vllm_config.device_config.device_type == "cpu"
    covered = {
        "hf_overrides": is_table,
        "rope": not shared.has_own_rope,
        "quantization": shared.is_checkpoints(model.quantization) and not is_on_cpu,
    }
    builder.make_portable("vllm", shared, filter(covered.get, covered))
