"""The part of a release's pins that needs LMCache and vLLM. The rest is in tests/release."""

import pytest

from keyengine.adapters.lmcache import stock
from release import api, pickles
from release.pins import each_pin


@each_pin("api-lmcache")
def test_a_released_name_is_as_it_was(name, released):
    assert api.breaks_of_name(name, released) == []


@pytest.mark.skipif(stock.release().numbers < (0, 5, 7), reason="the pins import from 0.5.7")
@each_pin("pickles-lmcache")
def test_released_keyed_tokens_load_here_and_in_a_fresh_process(name, released, tmp_path):
    for loaded in (pickles.load(released), pickles.load_in_a_fresh_process(released, tmp_path)):
        assert pickles.gives(loaded, released) == released["gives"]
