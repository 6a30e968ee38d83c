"""Every kernel that this CPU has, against hashlib. The sanitizer run uses this file too."""

import itertools
import json
import random
import struct
import subprocess
import sys
import threading
from array import array
from functools import partial

import pytest

from core.kernel_checks import CHECKS, PARENT
from core.vector_cases import VECTORS
from keyengine import kernel
from support import run_cli, skip_unless

KERNELS = list(enumerate(kernel.AVAILABLE[:-2]))


@pytest.fixture
def native():
    skip_unless(kernel.native, "the C extension is not built")
    return kernel.native


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize(("index", "name"), KERNELS)
def test_against_hashlib(native, index, name, check):
    check(native, index)


def test_no_kernel_fails_its_check_at_import(native):
    subprocess.run([sys.executable, "-P", "-W", "error", "-c", "import keyengine"], check=True)


@pytest.mark.parametrize(
    "arguments",
    [
        (0, 8, 8, 3, ()),
        (-4, 8, 8, 1, ()),
        (12, 8, 8, 1, ()),
        (0, 0, 8, 2, ()),
        (0, 8, 6, 1, ()),
        (0, 2**62, 8, 5, ()),
        (0, 8, 8, 2, ((2, b"x"),)),
        (0, 8, 8, 2, ((1, b"x"), (0, b"x"))),
        (0, 8, 8, 2, ((0, "x"),)),
    ],
)
def test_windows_outside_the_data_are_refused(native, arguments):
    with pytest.raises(ValueError):
        native.chain(0, PARENT, bytes(16), *arguments)


def test_packing_at_every_length(native):
    for count in range(140):
        ids = [i * 2654435761 % 2**32 for i in range(count)]
        expected = b"".join(n.to_bytes(4, "little") for n in ids)
        assert native.pack_ints(ids) == expected
        assert native.pack_buffer(array("I", ids), False, sys.byteorder == "big") == expected
        backwards = memoryview(array("q", ids[::-1]))[::-1]
        assert native.pack_buffer(backwards, True, sys.byteorder == "big") == expected
        for bad in (-1, 2**32, 2**70, True, None):
            assert native.pack_ints([*ids, bad]) is native.pack_ints([bad, *ids]) is None


def test_packing_sees_each_unusual_id_among_usual_ones(native):
    class Id(int):
        pass

    usual = list(range(250, 269))
    for at in range(len(usual)):
        for good in (0, 2**30 - 1, 2**30, 2**30 + 1, 2**32 - 1):
            ids = [*usual[:at], good, *usual[at + 1 :]]
            assert native.pack_ints(ids) == struct.pack(f"<{len(ids)}I", *ids)
        for bad in (-1, -300, 2**32, 2**60 + 1, True, Id(5), 5.0, object()):
            assert native.pack_ints([*usual[:at], bad, *usual[at + 1 :]]) is None


def test_the_tuple_step_is_python_s_hash(native):
    rng = random.Random(2)
    for parent in (0, -1, -2, 2**61 - 1, -(2**61), 2**63 - 1, -(2**63), rng.getrandbits(63)):
        for count in (0, 1, 2, 257):
            ids = (2**32 - 1, *(rng.getrandbits(32) for _ in range(256)))[:count]
            assert native.tuple_step(parent, native.pack_ints(ids)) == hash((parent, ids, ()))


@pytest.mark.parametrize("chunk_size", [1, 3, 16])
def test_the_tuple_chain_is_python_s_hash_of_each_chunk(native, chunk_size):
    rng = random.Random(3)
    for length in range(10 * chunk_size):
        ids = tuple(rng.getrandbits(32) for _ in range(length))
        hashes = [-(2**63)]
        for at in range(0, length, chunk_size):
            hashes.append(hash((hashes[-1], ids[at : at + chunk_size], ())))
        root, *expected = hashes
        chain = partial(native.tuple_chain, root, native.pack_ints(ids), chunk_size)
        for count in range(len(expected) + 1):
            assert chain(count) == expected[:count]
        with pytest.raises(ValueError, match="do not fill"):
            chain(len(expected) + 1)


@pytest.mark.parametrize(("index", "name"), KERNELS)
def test_a_long_input_lets_other_threads_run(native, index, name):
    data, has_run, go = bytes(1 << 22), [], threading.Event()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so only a released GIL lets the other thread in
    try:
        other = threading.Thread(target=lambda: has_run.append(go.wait()))
        other.start()
        go.set()
        for _ in range(2000):
            if has_run:
                break
            native.chain(index, PARENT, data, 0, 1024, 1024, 4096, ())
        assert has_run
    finally:
        sys.setswitchinterval(interval)
        other.join()


CHECK_VECTORS = """
import json, sys
if sys.argv[2] == "no extension":
    sys.modules["keyengine._native"] = None
from keyengine import KeyEngine, Request, kernel
cases = [c for c in json.load(open(sys.argv[1], "rb")) if list(c["request"]) == ["token_count"]]
for case in cases:
    ids = [i * 2654435761 % 2**32 for i in range(case["request"]["token_count"])]
    assert KeyEngine(case["config"]).keys(Request(ids)).texts() == [k[2] for k in case["keys"]]
print(kernel.ACTIVE, len(cases) > 15)
"""


@pytest.mark.parametrize("name", [*kernel.AVAILABLE, "no extension"])
def test_every_path_gives_the_committed_keys(name, monkeypatch):
    monkeypatch.setenv("KEYENGINE_KERNEL", name if name in kernel.AVAILABLE else "")
    command = [sys.executable, "-P", "-c", CHECK_VECTORS, VECTORS, name]
    printed = subprocess.run(command, capture_output=True, text=True)
    assert printed.stdout == f"{name.replace('no extension', 'python')} True\n", printed.stderr


def test_a_build_from_older_source_gives_way_to_python(native):
    assert {name for name in dir(native) if not name.startswith("_")} == kernel._FUNCTIONS
    older = (
        "import sys, types\n"
        "sys.modules['keyengine._native'] = older = types.ModuleType('keyengine._native')\n"
        "older.__file__, older.kernels = '_native.so', lambda: ('sha-ni',)\n"
    )
    command = [sys.executable, "-P", "-c", older + CHECK_VECTORS, VECTORS, "older"]
    printed = subprocess.run(command, capture_output=True, text=True)
    assert printed.stdout == "python True\n", printed.stderr
    assert "Reinstall keyengine" in printed.stderr


def test_version_names_the_active_path():
    assert f"({kernel.ACTIVE}: " in run_cli("--version").stdout
    assert "pure Python" in run_cli("--version", env={"KEYENGINE_KERNEL": "python"}).stdout


def test_pack_json_agrees_with_json(native):
    pieces = ["", "0", "7", "01", "4294967295", "4294967296", "9" * 25, "-1", "1.0", *", ]é"]
    texts = [f"[{''.join(parts)}]" for parts in itertools.product(pieces, repeat=4)]
    for text in [*texts, "", "[", "]", "1", "[1", json.dumps(list(range(0, 2**32, 2**20 + 1)))]:
        try:
            expected = struct.pack(f"<{len(json.loads(text))}I", *json.loads(text))
        except (ValueError, TypeError, struct.error):
            expected = None
        assert native.pack_json(text.encode()) == expected, text
