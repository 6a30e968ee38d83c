"""The public names that need LMCache and vLLM can be inspected."""

import pytest

from core.introspection import inspect_fully
from release import api

MODULES = ["keyengine.adapters.lmcache", "keyengine.adapters.vllm.scheduler"]


@pytest.mark.parametrize("name", api.exported(MODULES))
def test_a_public_name_has_a_signature_and_type_hints(name):
    inspect_fully(api.resolve(name))
