"""The committed vectors are fresh, and the library and the reference both follow them."""

import json

import pytest

from core.spec.calls import Library
from core.spec.files import FILES, FOLDER, answer, committed, routes, text_of

CASES = [case for file in FILES for case in committed(file)]


@pytest.mark.parametrize("file", FILES)
def test_a_file_is_what_its_cases_and_the_reference_give(file):
    """If a case was added, write the files again. If an output changed, stored caches miss."""
    assert text_of(file).splitlines() == (FOLDER / file).read_text(encoding="utf-8").splitlines()


@pytest.mark.parametrize("file", FILES)
def test_any_parser_reads_a_file_exactly(file):
    numbers = []
    text = (FOLDER / file).read_text(encoding="utf-8")
    cases = json.loads(text, parse_int=numbers.append, parse_float=pytest.fail)
    assert all(abs(int(number)) <= 2**53 for number in numbers)
    assert json.dumps(cases, ensure_ascii=False).encode()
    assert len({case["name"] for case in cases}) == len(cases)


@pytest.mark.filterwarnings("ignore:placeholder_substitution is deprecated")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_the_library_gives_the_output(case):
    for route in routes(case):
        assert answer(Library(route), case) == case["output"]
