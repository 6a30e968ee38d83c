"""The Arm kernel under qemu, and the AVX-512 kernels on emulated intrinsics: `make test-cpus`."""

import json
import platform
import re
import subprocess
import sysconfig
from pathlib import Path

import pytest

from core.cpus.foreign import (
    ARM_COMPILER,
    SOURCE,
    STRICT,
    Driver,
    build_for_arm,
    build_with_emulated_avx512,
    need,
)
from core.kernel_checks import CHECKS
from core.strategies import fast_rows
from core.vector_cases import VECTORS, expand
from keyengine.request import rows
from keyengine.schema import v2

IS_X86 = platform.machine() == "x86_64"
FOREIGN = {"arm-sha2": build_for_arm}
if IS_X86:
    FOREIGN["avx512"] = build_with_emulated_avx512
    # SIMDe has no SHA-NI, so these two need the real one.
    if "sha_ni" in Path("/proc/cpuinfo").read_text():
        FOREIGN["avx512+sha-ni"] = FOREIGN["avx512+sha-ni+overlap"] = build_with_emulated_avx512


@pytest.fixture(scope="module")
def commands(tmp_path_factory):
    return {build: build(tmp_path_factory.mktemp("build")) for build in set(FOREIGN.values())}


@pytest.fixture(params=FOREIGN)
def foreign(request, commands):
    command = commands[FOREIGN[request.param]]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        driver = Driver(process)
        yield driver, driver.kernels().index(request.param)
    assert process.returncode == 0


@pytest.mark.parametrize("check", CHECKS)
def test_against_hashlib(foreign, check):
    check(*foreign)


def test_the_check_at_import_finds_only_the_planted_fault(foreign):
    driver, _ = foreign
    assert [name for name in driver.kernels() if name.endswith(":wrong")] == ["planted:wrong"]


def test_the_committed_vectors(foreign, monkeypatch):
    driver, index = foreign
    calls = []

    class Native:
        """Python binds the extra keys, and the driver does all the hashing."""

        digest_rows = driver.digest_rows

        def chain(*arguments):
            calls.append(arguments)
            return driver.chain(*arguments)

    for module in (v2, rows):
        monkeypatch.setattr(module, "native", Native)
        monkeypatch.setattr(module, "SHA256_INDEX", index)
    monkeypatch.setattr(v2.Hasher, "chunks", v2.Hasher._chunks_bound_in_python)
    for case in json.loads(VECTORS.read_bytes()):
        found = fast_rows(case["config"], expand(case["request"]))
        assert found == list(map(tuple, case["keys"])), case["name"]
    assert len(calls) > 30


def test_the_whole_extension_compiles_for_arm():
    need(ARM_COMPILER)
    python = ["-isystem", sysconfig.get_path("include")]
    subprocess.run(
        [ARM_COMPILER, "-fsyntax-only", *STRICT, *python, *SOURCE.glob("*.c")], check=True
    )


@pytest.mark.skipif(not IS_X86, reason="it needs a compiler for x86")
def test_only_the_overlapped_lanes_hold_sha_ni():
    """The others run on CPUs that lack it, or that stall on it."""
    command = ["gcc", "-O3", "-S", "-o", "-", SOURCE / "sha256_avx512.c"]
    functions = re.split(r"^(\w+):$", subprocess.check_output(command, text=True), flags=re.M)
    bodies = dict(zip(functions[1::2], functions[2::2], strict=True))
    holds_sha_ni = {name: "sha256rnds2" in body for name, body in bodies.items()}
    assert holds_sha_ni == {"ke_batch_avx512": False, "ke_batch_avx512_with_links": True}
    assert "vzeroupper" in bodies["ke_batch_avx512"]
