"""A quick, seeded slice of the soak, and proof that it can fail."""

import os
import subprocess
import sys
from collections import Counter

import pytest

from keyengine import kernel
from soak import faults
from soak.kernels import load_libraries
from soak.rounds import FAULTS, Round
from soak.spelling import CONTAINERS
from support import ROOT

STEPS = 40


@pytest.fixture(scope="module")
def libraries():
    return load_libraries()


def finds(libraries, kind):
    return any(Round(libraries, 0, number).run(STEPS).tally[kind] for number in range(200))


def test_a_slice_finds_nothing_and_draws_every_kind_of_case(libraries):
    tally = Counter()
    for number in range(40):
        done = Round(libraries, 0, number).run(STEPS)
        assert done.first_fault is None
        tally.update(done.tally)
    assert [tally[kind] for kind in FAULTS] == [0, 0, 0]
    assert min(tally["hits"], tally["distinct"]) > tally["chunks"] / 4
    kinds = [
        *(f"chunks from the kernel {name}" for name in kernel.AVAILABLE),
        *(f"tokens as {name}" for name in CONTAINERS),
        *("chunks under sha256", "chunks under xxh3_128", "chunks with lookahead"),
        *("chunks that are segments", "tracker cuts", "tracker extensions", "streamed media"),
    ]
    assert [kind for kind in kinds if tally[kind] < 100] == []


@pytest.mark.parametrize(
    ("kind", "fault"),
    [
        pytest.param(kind, fault, id=name)
        for kind, group in zip(
            FAULTS, (faults.WRONG_HITS, faults.NEEDLESS_MISSES, faults.WRONG_SPANS), strict=True
        )
        for name, fault in group.items()
    ],
)
def test_a_planted_fault_is_found(libraries, kind, fault):
    fastest = kernel.AVAILABLE[0]
    assert finds({fastest: faults.planted(libraries[fastest], fault)}, kind)


def test_a_kernel_that_disagrees_with_the_others_is_found(libraries):
    fault = faults.settings(lambda config: {"model": config["model"] + "'"})
    assert finds(libraries | {"odd": faults.planted(libraries["python"], fault)}, "needless misses")


def test_the_command_repeats_a_round_in_any_process():
    def counts(hash_seed):
        env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), *sys.path])}
        command = [sys.executable, "-P", "-m", "soak", "--chunks=1", "--seed=5", "--first-round=3"]
        printed = subprocess.check_output(command, env=env | {"PYTHONHASHSEED": hash_seed})
        return printed.decode().splitlines()[:-1]

    first = counts("1")
    assert first[0] == "seed 5, from round 3" and first[1].startswith("before round 4: ")
    assert first == counts("2")
