"""Every public name can be inspected. The connectors, which need LMCache, are in tests/engines."""

import pytest

from core.introspection import inspect_fully
from release import api


@pytest.mark.parametrize("name", api.exported(api.MODULES) + api.OTHER_NAMES)
def test_a_public_name_has_a_signature_and_type_hints(name):
    inspect_fully(api.resolve(name))


def test_the_walk_finds_a_hint_that_does_not_resolve():
    class Broken:
        @property
        def part(self) -> "Missing":  # noqa: F821
            pass

    Broken.part.fget.__module__ = "keyengine.sample"
    with pytest.raises(NameError):
        inspect_fully(Broken)
