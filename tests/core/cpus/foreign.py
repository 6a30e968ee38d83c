"""Kernels that this CPU cannot run, behind the same calls as `keyengine._native`."""

import shutil
import struct
import subprocess
from pathlib import Path

import keyengine
from support import skip_unless

HERE = Path(__file__).parent
SOURCE = Path(keyengine.__file__).parent / "csrc"
WITHOUT_PYTHON = [*SOURCE.glob("sha256*.c"), SOURCE / "hashing.c", SOURCE / "detect.c"]
STRICT = ["-Wall", "-Wextra", "-Wno-missing-field-initializers", "-Werror", f"-I{SOURCE}"]
ARM_COMPILER = "aarch64-linux-gnu-gcc"


def need(*programs):
    for program in programs:
        skip_unless(shutil.which(program), f"{program} is not installed; see .ci/run")


def build_for_arm(folder):
    """The command that serves the Arm kernel."""
    need(ARM_COMPILER, "qemu-aarch64")
    program = folder / "arm"
    sources = [HERE / "driver.c", *WITHOUT_PYTHON]
    subprocess.run([ARM_COMPILER, "-O3", "-static", *STRICT, *sources, "-o", program], check=True)
    return ["qemu-aarch64", "-cpu", "neoverse-n1", program]  # Graviton 2's core


def build_with_emulated_avx512(folder):
    """The command that serves the AVX-512 kernels, under AddressSanitizer."""
    skip_unless(Path("/usr/include/simde").is_dir(), "libsimde-dev is not installed; see .ci/run")
    compiler = ["gcc", "-O1", "-fsanitize=address", "-Wno-psabi", *STRICT]
    emulated = [SOURCE / "sha256_avx512.c", SOURCE / "detect.c"]
    subprocess.run(
        [*compiler, "-include", HERE / "emulated_avx512.h", "-c", *emulated], cwd=folder, check=True
    )
    others = [HERE / "driver.c", *(file for file in WITHOUT_PYTHON if file not in emulated)]
    program = folder / "avx512"
    subprocess.run([*compiler, *others, *folder.glob("*.o"), "-o", program], check=True)
    return ["env", "ASAN_OPTIONS=detect_leaks=0", program]


def _sized(data):
    return struct.pack("<Q", len(data)) + bytes(data)


class Driver:
    def __init__(self, process):
        self._process = process
        self._names = tuple(process.stdout.readline().decode().split())

    def kernels(self):
        return self._names

    def chain(self, kernel, parent, data, start, stride, size, count, extras):
        return self._ask(kernel, True, parent, data[start:], stride, size, count, extras)

    def digest_rows(self, kernel, head, data, skipped):
        width = len(data) // len(skipped)
        digests = self._ask(kernel, False, head, data, width, width, len(skipped), ())
        return tuple(None if skip else digests[32 * at :][:32] for at, skip in enumerate(skipped))

    def _ask(self, kernel, is_chain, head, data, stride, size, count, extras):
        job = struct.pack("<6Q", kernel, is_chain, stride, size, count, len(extras))
        job += _sized(head) + _sized(data)
        job += b"".join(struct.pack("<Q", window) + _sized(extra) for window, extra in extras)
        self._process.stdin.write(job)
        self._process.stdin.flush()
        return self._process.stdout.read(32 * count)
