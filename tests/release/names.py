"""What the pins of every adapter's stored names share. None depends on the host or on a hub."""

import contextlib
import functools
import hashlib
import json
import os
import tempfile
from pathlib import Path
from unittest import mock

from keyengine import LoRA, Media, Request

MODEL, COMMIT = "org/model", "0123456789abcdef0123456789abcdef01234567"
IMAGE_TOKEN = 99
IMAGE_ID = hashlib.sha256(b"cat").hexdigest()
LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 128,
    "intermediate_size": 64,
    "max_position_embeddings": 4096,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "num_key_value_heads": 2,
    "rope_theta": 10000.0,
    "vocab_size": 128,
}
LLAVA = {
    "architectures": ["LlavaForConditionalGeneration"],
    "model_type": "llava",
    "dtype": "bfloat16",
    "image_token_index": IMAGE_TOKEN,
    "text_config": LLAMA,
    "vision_config": {"model_type": "clip_vision_model"},
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
_NAMING_SETTINGS = (
    *("model", "revision", "kv_dtype", "chunk_size", "lookahead", "world_size", "target"),
    *("namespace", "layout"),
)


def requests(chunk_size, image_id=IMAGE_ID):
    """Each has two full chunks and a tail. The image is in the second chunk."""
    text = [1 + position % 90 for position in range(2 * chunk_size + 3)]
    pictured = list(text)
    pictured[chunk_size + 1 : chunk_size + 5] = [IMAGE_TOKEN] * 4
    return {
        "text": Request(text),
        "salted": Request(text, cache_salt="acme"),
        "LoRA": Request(text, lora=LoRA("sql", "ab12")),
        "image": Request(pictured, [Media(image_id, chunk_size + 1, 4)]),
    }


def pin(config, names):
    """The names, and the settings behind them, which show where a difference comes from."""
    settings = {name: getattr(config, name) for name in _NAMING_SETTINGS}
    return json.loads(json.dumps(settings | {"names": names}))


def assert_same(current, released):
    """Compares the settings as JSON too, since 1, 1.0 and True give different keys."""
    assert current == released
    assert json.dumps(current, sort_keys=True) == json.dumps(released, sort_keys=True)


@contextlib.contextmanager
def scratch_folder():
    """Works in an empty folder, so that the paths in a config are the same everywhere."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        yield Path(folder)


def write_files(folder, files):
    """With a fixed time, which the name of a local checkpoint includes."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
        os.utime(folder / name, (1_700_000_000, 1_700_000_000))
    return str(folder)


def write_lora(folder):
    settings = {"peft_type": "LORA", "r": 8, "lora_alpha": 16, "target_modules": ["k_proj"]}
    return write_files(folder, {"adapter_config.json": settings, "adapter_model.safetensors": "w"})


@functools.cache
def _hub_folder():
    """One for the whole process, since an engine remembers where it found a model."""
    return tempfile.TemporaryDirectory()


@contextlib.contextmanager
def hub_cache(configs):
    """An offline hub cache, with each model's config.json at `COMMIT`."""
    from huggingface_hub import constants

    folder = _hub_folder().name
    for model, config in configs.items():
        repository = Path(folder, f"models--{model.replace('/', '--')}")
        write_files(repository / "refs", {"main": COMMIT})
        write_files(repository / "snapshots" / COMMIT, {"config.json": config})
    with mock.patch.multiple(constants, HF_HUB_CACHE=folder, HF_HUB_OFFLINE=True):
        yield
