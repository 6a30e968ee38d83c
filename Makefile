PYTHON ?= python3
export PYTHON

# The engines report usage unless told not to, and must stay on loopback.
export DO_NOT_TRACK = 1
export HF_HUB_DISABLE_TELEMETRY = 1
export LMCACHE_TRACK_USAGE = false
export VLLM_NO_USAGE_STATS = 1
export VLLM_HOST_IP = 127.0.0.1
export GLOO_SOCKET_IFNAME = lo
export AWS_EC2_METADATA_DISABLED = true

BUILD_INPUTS := pyproject.toml setup.py $(wildcard keyengine/csrc/*)
PIP := .venv/bin/python -m pip install --quiet

.PHONY: demo test test-wheel lint sanitize test-engines bench-migrate bench-audit

demo: .venv/.base
	@.venv/bin/python examples/demo.py

test: .venv/.test
	.venv/bin/python -m pytest

test-wheel:
	.ci/wheel

lint: .venv/.lint
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

sanitize: .venv/.test
	.ci/sanitize

test-engines: test-vllm-lmcache test-transformers-sdk
	.venvs/engines/bin/python -m pytest tests/engines/conformance

bench-migrate: .venv/.test
	.venv/bin/python benchmarks/migrate.py docs/benchmarks/migration.md

bench-audit: .venv/.base
	@test -f "$(TRACE)" || { echo "Set TRACE to Mooncake's conversation_trace.jsonl."; exit 2; }
	.venv/bin/python benchmarks/audit.py docs/benchmarks/audit.md "$(TRACE)"

.venv/.base: $(BUILD_INPUTS)
	$(PYTHON) -m venv .venv
	$(PIP) -e .
	@touch $@

.venv/.test: .venv/.base envs/torch.txt
	$(PIP) -r envs/torch.txt -e '.[test]'
	@touch $@

.venv/.lint: .venv/.base
	$(PIP) -e '.[lint]'
	@touch $@

.SECONDEXPANSION:
.PRECIOUS: .venvs/%/.ready
.venvs/%/.ready: $$(wildcard envs/$$*.txt envs/$$*.no-deps.txt) $(BUILD_INPUTS)
	envs/create $*

include $(wildcard mk/*.mk)
