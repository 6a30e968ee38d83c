"""A server with ordinary settings keeps the stored names that a release gave it."""

from release import names_sglang
from release.names import assert_same
from release.pins import each_pin


@each_pin("names-sglang")
def test_a_server_keeps_its_names(name, released):
    assert_same(names_sglang.observe(name), released)
