.PHONY: test-cpus

# The Arm kernel under qemu, and the AVX-512 kernels on SIMDe. .ci/run names Debian's packages.
test-cpus: .venv/.test
	.venv/bin/python -m pytest tests/core/cpus/other_cpus.py
