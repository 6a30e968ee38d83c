"""Off the vectors too, the library and the reference refuse the same inputs."""

import copy
import random

import pytest

from core.spec.calls import Library, Reference
from core.spec.files import FILES, committed
from core.spec.notation import expanded
from keyengine import KeyEngineError
from keyengine.schema.reference import Refused

ODD = [None, True, False, -1, 0, 1, 2, 7, 8, 256, 65_536, 2**32, 2**63, 0.0, 1.0, "", "a", "uuid:1"]
ODD += ["all", "mp", [], [0], [7, 3], ["lora"], [None], {}, {"a": 1}, {"name": "a"}]
SEEDS = [
    expanded(case[part])
    for file in FILES
    for case in committed(file)
    for part in ("input", "refused")
    if case["call"] == "keys" and part in case and case.get("optional") != "log"
    if "request" in case[part] and "$repeat" not in str(case[part])
]


def places(value):
    """(container, index) for each value inside."""
    if isinstance(value, dict | list):
        for index in value if isinstance(value, dict) else range(len(value)):
            yield value, index
            yield from places(value[index])


def crossed(rng):
    """Two of the vectors' inputs in one, maybe with a value replaced."""
    one, other = copy.deepcopy(rng.sample(SEEDS, 2))
    given = one | {part: other[part] | one[part] for part in ("config", "request")}
    if rng.random() < 0.6:
        container, index = rng.choice([*places(given["config"]), *places(given["request"])])
        container[index] = copy.deepcopy(rng.choice(ODD))
    return given


def outcome(implementation, refusal, given):
    try:
        return implementation.keys(**given)
    except refusal:
        return "refused"


@pytest.mark.filterwarnings("ignore:placeholder_substitution is deprecated")
def test_crossed_and_damaged_inputs_have_one_outcome():
    rng = random.Random(0)
    refused = 0
    for number in range(3000):
        given = crossed(rng)
        expected = outcome(Reference(), Refused, given)
        assert outcome(Library(as_lines=number % 2), KeyEngineError, given) == expected, given
        refused += expected == "refused"
    assert 300 < refused < 2700
