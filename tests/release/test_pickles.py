"""What a release pickled still loads, and gives what it gave."""

from release import pickles
from release.pins import each_pin


@each_pin("pickles")
def test_a_released_pickle_loads(name, released):
    assert pickles.gives(pickles.load(released), released) == released["gives"]


@each_pin("pickles")
def test_a_released_pickle_loads_in_a_fresh_process(name, released, tmp_path):
    loaded = pickles.load_in_a_fresh_process(released, tmp_path)
    assert pickles.gives(loaded, released) == released["gives"]


def test_the_check_overlooks_a_new_field_but_no_other_change():
    config = pickles.dual_engine().config
    released = {"gives": pickles.observe(config)}
    del released["gives"]["legacy"]["vllm"]
    assert pickles.gives(config, released) == released["gives"]
    for change in ({"namespace": {"new": 1}}, {"legacy": {"model": "other"}}):
        assert pickles.gives(type(config).load(config, **change), released) != released["gives"]
