"""The adapters that need no engine keep a release's stored names. tests/engines has the others."""

from release import names_sdk, names_trtllm
from release.names import assert_same
from release.pins import each_pin


@each_pin("names-sdk")
def test_the_sdk_keeps_its_names(name, released):
    assert_same(names_sdk.observe(name), released)


@each_pin("names-trtllm")
def test_tensorrt_llm_keeps_its_names(name, released):
    assert_same(names_trtllm.observe(name), released)
