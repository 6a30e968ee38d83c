.PHONY: test-sglang test-sglang-cpu

# SGLang compiles its hash on first use, and looks for ninja on the PATH.
SGLANG_PYTEST = PATH="$(CURDIR)/.venvs/sglang/bin:$$PATH" .venvs/sglang/bin/python -m pytest

test-sglang: .venvs/sglang/.ready
	$(SGLANG_PYTEST) tests/engines/sglang

# A whole engine generates, with two small models from the hub. It needs unshare and ip.
test-sglang-cpu: .venvs/sglang/.ready
	$(SGLANG_PYTEST) -rP --show-capture=stdout --timeout=2000 tests/engines/sglang/whole_engine.py
