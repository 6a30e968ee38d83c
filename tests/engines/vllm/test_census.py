"""The census against the installed release: it lacks no name, and holds none that is made up."""

import functools
import tomllib
from pathlib import Path

import pytest

from engines.vllm import declared
from engines.vllm.builders import RELEASE, VLM, build_config
from engines.vllm.declared import CENSUS
from keyengine.adapters.common.census import Kind
from keyengine.adapters.vllm.settings import Departures

FINDERS = {
    Kind.SETTING: declared.settings,
    Kind.ENVIRONMENT: declared.variables,
    Kind.REQUEST: declared.request_fields,
    Kind.TRANSFER: lambda: declared.keys_read("transfer"),
}
ELSEWHERE = tomllib.loads(Path(__file__).with_name("census_elsewhere.toml").read_text())


@functools.cache
def installed(kind):
    return FINDERS[kind]()


@pytest.mark.parametrize("kind", Kind)
def test_the_census_lacks_no_name_of_this_release(kind):
    assert len(installed(kind)) > 10
    assert CENSUS.unlisted(kind, installed(kind)) == []


@pytest.mark.parametrize("kind", Kind)
def test_each_name_is_of_a_supported_release(kind):
    """Each release answers for its share, so all six together answer for the whole census."""
    elsewhere = ELSEWHERE[kind]
    release = ".".join(map(str, RELEASE))
    if release == "0.35":
        share = set(CENSUS.names(kind)).difference(*elsewhere.values())
    else:
        share = set(elsewhere.get(release, ()))
    assert sorted(share - installed(kind)) == []
    assert CENSUS.unlisted(kind, set().union(*elsewhere.values())) == []


def test_a_built_config_holds_nothing_unlisted():
    """vLLM adds attributes as it builds a config, which no class declares."""
    departing = Departures(build_config(VLM)).settings
    assert "model_config.model" in departing
    assert CENSUS.unlisted(Kind.SETTING, departing) == []
