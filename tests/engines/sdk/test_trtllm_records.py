"""TensorRT-LLM's arguments are pydantic models, which only the engines' environment has."""

import enum
import functools

import pytest
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, model_validator

from keyengine.adapters import trtllm


class LoadFormat(enum.Enum):
    AUTO = 0
    DUMMY = 1


class KvCacheConfig(BaseModel):
    dtype: str = "auto"
    tokens_per_block: int = 32
    free_gpu_memory_fraction: float = 0.9
    new_interleave: bool = True


class NewConfig(BaseModel):
    sizes: list[int] | None = None

    @model_validator(mode="after")
    def fill_in(self):
        self.sizes = self.sizes or [1, 2]
        return self


class Args(BaseModel):
    model_config = ConfigDict(extra="allow")

    model: str
    dtype: str = "auto"
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    load_format: LoadFormat = LoadFormat.AUTO
    checkpoint_format: str | None = None
    kv_cache_config: KvCacheConfig = Field(default_factory=KvCacheConfig)
    new_limit: int = 64
    new_config: NewConfig = Field(default_factory=NewConfig)
    new_feature: NewConfig | None = None
    _session: object = PrivateAttr(default_factory=object)

    @model_validator(mode="after")
    def fill_in(self):
        self.checkpoint_format = self.checkpoint_format or "HF"
        return self

    @functools.cached_property
    def is_ready(self):
        return True


def added(**changes):
    arguments = Args(model="org/m", **changes)
    assert arguments.is_ready
    config = trtllm.to_config(arguments, {"dtype": "bfloat16"}, {"revision": "1"})
    return set(config.namespace) - {"rope"}


def test_fields_at_their_own_defaults_add_nothing():
    assert (
        added() == added(new_limit=64, kv_cache_config={"free_gpu_memory_fraction": 0.5}) == set()
    )


@pytest.mark.parametrize(
    ("changes", "entry"),
    [
        ({"load_format": LoadFormat.DUMMY}, "load_format"),
        ({"new_limit": 0}, "new_limit"),
        ({"kv_cache_config": {"new_interleave": False}}, "kv_cache_config.new_interleave"),
        ({"new_config": {"sizes": [4]}}, "new_config.sizes"),
        ({"new_feature": {}}, "new_feature"),
        ({"undeclared": 1}, "undeclared"),
    ],
)
def test_a_field_that_departs_is_keyed_under_its_own_name(changes, entry):
    assert added(**changes) == {entry}
