"""The spec's rules, the library's refusals and the cases are three views of one list."""

import inspect
import re
import tempfile
from functools import cache
from pathlib import Path

import pytest

from core.spec import python_cases
from core.spec.calls import Library, Reference
from core.spec.files import answer, committed, routes
from core.spec.sites import Trail, key_path_sites, sites_in
from keyengine import Config, KeyEngineError
from keyengine.config import LegacyConfig
from keyengine.logs.requests import REQUEST_FIELDS
from keyengine.producers.loader import BUILT_IN
from keyengine.schema import reference
from support import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:placeholder_substitution is deprecated")
PAGES = [ROOT / "docs/spec.md", *sorted((ROOT / "docs/spec").glob("*.md"))]
VECTORS = {case["name"]: case for case in committed("refusals.json")}
IN_PYTHON = {
    f"{rule} {number}": call
    for rule, calls in python_cases.CASES.items()
    for number, call in enumerate(calls, 1)
}


def first_column(heading, pages=PAGES):
    """The names in the first column of the tables that start with `heading`."""
    text = "\n".join(page.read_text(encoding="utf-8") for page in pages)
    tables = re.findall(rf"^\| {heading} \|.*\n((?:\|.*\n)+)", text, re.M)
    cells = re.findall(r"^\|(.*?)\|", "".join(tables), re.M)
    return re.findall("`(.*?)`", "".join(cells))


def trail_of(call, *arguments):
    with pytest.raises(KeyEngineError) as refusal:
        call(*arguments)
    return Trail.of(refusal.value)


@cache
def trails(name):
    if name in VECTORS:
        case = VECTORS[name]
        return [trail_of(answer, Library(route), case, "refused") for route in routes(case)]
    call = IN_PYTHON[name]
    with tempfile.TemporaryDirectory() as parent:
        folder = Path(parent, "case")
        folder.mkdir()
        return [trail_of(call, folder) if inspect.signature(call).parameters else trail_of(call)]


@pytest.mark.parametrize("name", [*VECTORS, *IN_PYTHON])
def test_the_library_refuses(name):
    assert all(trail.message for trail in trails(name))


@pytest.mark.parametrize("name", VECTORS)
def test_the_reference_refuses_by_the_rule(name):
    with pytest.raises(reference.Refused) as refusal:
        answer(Reference(), VECTORS[name], "refused")
    assert refusal.value.rule == VECTORS[name]["rule"]


def test_each_rule_is_stated_once_and_has_a_case():
    cited = {case["rule"] for case in VECTORS.values()} | set(python_cases.CASES)
    assert sorted(first_column("rule")) == sorted(cited)


def test_each_rule_that_a_port_can_break_has_a_vector():
    without = set(first_column("rule")) - {case["rule"] for case in VECTORS.values()}
    only_in_python = first_column("rule", [ROOT / "docs/spec/python.md"])
    assert without == {*only_in_python, "log-record", "media-image", "adapter-changed"}


def test_the_library_has_no_refusal_that_the_spec_lacks():
    """State a new refusal as a rule in docs/spec, and give it a case in this folder."""
    taken = [trail for name in [*VECTORS, *IN_PYTHON] for trail in trails(name)]
    sites = key_path_sites()
    assert len(sites) > 100
    assert [site for site in sites if not any(trail.passes(site) for trail in taken)] == []


def test_each_form_of_a_new_refusal_would_be_seen(tmp_path):
    source = tmp_path / "new.py"
    source.write_text(
        "def new(a):\n"
        "    check_text('a', a)\n"
        "    rows = [(a > 1, f'a is {a}; it must be 1 or less')]\n"
        "    raise ValueError\n"
    )
    sites = sites_in(source)
    assert [site.lines.start for site in sites] == [2, 3, 4]
    trail = Trail(frozenset([(source, 4)]), "a is 2; it must be 1 or less")
    assert list(map(trail.passes, sites)) == [False, True, True]


def test_the_spec_has_every_setting_field_and_option():
    assert set(first_column("setting")) == set(Config.__struct_fields__)
    assert set(first_column("in `legacy`")) == set(LegacyConfig.__struct_fields__)
    assert set(first_column("field")) == REQUEST_FIELDS - {
        *("prompt_token_ids", "mm_hashes", "mm_positions")
    }
    options = [
        f"{name}.{option}"
        for name, producer in BUILT_IN.items()
        for option in inspect.signature(producer).parameters
    ]
    assert sorted(first_column("option")) == sorted(options)
