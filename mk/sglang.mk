.PHONY: test-sglang

# SGLang compiles its hash on first use, and looks for ninja on the PATH.
test-sglang: .venvs/sglang/.ready
	PATH="$(CURDIR)/.venvs/sglang/bin:$$PATH" .venvs/sglang/bin/python -m pytest tests/engines/sglang
