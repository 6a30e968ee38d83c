"""An ordinary model keeps the stored names that a release gave it."""

from release import names_transformers
from release.names import assert_same
from release.pins import each_pin


@each_pin("names-transformers")
def test_a_model_keeps_its_names(name, released):
    assert_same(names_transformers.observe(name), released)
