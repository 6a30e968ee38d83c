"""An engine with ordinary settings keeps a release's stored names and connector options."""

import pytest

from engines.vllm.builders import RELEASE
from release import names_vllm, options_vllm
from release.names import assert_same
from release.pins import each_pin

pytestmark = pytest.mark.skipif(
    RELEASE < (0, 35), reason="the pins are of vLLM 0.35; earlier releases have other media ids"
)


@each_pin("names-vllm")
def test_an_engine_keeps_its_names(name, released):
    assert_same(names_vllm.observe(name), released)


@each_pin("options-vllm")
def test_a_connector_option_does_what_it_did(name, released):
    assert options_vllm.observe(name) == released
