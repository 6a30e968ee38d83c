import enum
from dataclasses import dataclass

import pytest

from keyengine import ConfigError
from keyengine.adapters.common.namespace import NamespaceBuilder
from keyengine.adapters.common.revision import Checkpoint
from keyengine.adapters.common.spelling import AS_TABLES, AS_TEXT

COMMIT = "a" * 40
FROM_HUB = Checkpoint("org/m", COMMIT)
ON_DISK = Checkpoint("/models/m", infer=lambda: "files:1")


class Format(enum.StrEnum):
    FP8 = "fp8"


@dataclass
class Scales:
    dynamic: bool


@pytest.fixture(params=[AS_TABLES, AS_TEXT], ids=["tables", "text"])
def build(request):
    def build(settings=None, checkpoint=FROM_HUB, **entries):
        builder = NamespaceBuilder(settings, request.param)
        builder.name_weights(checkpoint)
        builder.require(kv_dtype="torch.bfloat16", lookahead=1)
        builder.suggest(chunk_size=16)
        builder.add_to_namespace(rope={"theta": 1.0}, **entries)
        builder.add_to_layout(device="cpu")
        return builder.build()

    return build


def test_an_entry_that_is_not_set_changes_nothing(build):
    assert build(a=None, b=False, c={}, d="") == build() != build(a=True)


def test_the_operator_may_add_repeat_and_replace_what_is_only_suggested(build):
    config = build({"chunk_size": 64, "kv_dtype": "bf16", "namespace": {"site": 1}})
    assert (config.chunk_size, config.namespace) == (64, build().namespace | {"site": 1})
    assert build(config) == config


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"lookahead": 0}, "lookahead"),
        ({"kv_dtype": "float16"}, "kv_dtype"),
        ({"namespace": {"rope": {"theta": 2.0}}}, "namespace.rope"),
        ({"layout": {"device": "cuda"}}, "layout.device"),
        ({"revision": "old"}, "revision"),
        ({"model": "org/other"}, "model"),
    ],
)
def test_a_setting_that_contradicts_the_engine_is_refused(build, settings, name):
    with pytest.raises(ConfigError, match=f"sets {name} to"):
        build(settings)


def test_only_weights_with_no_commit_are_the_operator_s_to_name(build):
    assert build(checkpoint=ON_DISK).revision == "files:1"
    named = build({"model": "org/m", "revision": COMMIT}, ON_DISK)
    assert named == build()
    with pytest.raises(ConfigError, match="set 'revision'"):
        build(checkpoint=Checkpoint("org/m"))


def test_each_spelling_keeps_its_released_form():
    value = {1: (Format.FP8, None), "names": {"b", "a"}}
    assert AS_TABLES.entry(value) == {"1": ["fp8", None], "names": ["a", "b"]}
    assert AS_TEXT.entry(value) == r'{"1":["FP8",null],"names":["\"a\"","\"b\""]}'
    assert AS_TEXT.entry(Scales(True)) == '{"dynamic":true}'
    with pytest.raises(ConfigError, match="holds a object"):
        AS_TEXT.entry([object()])
