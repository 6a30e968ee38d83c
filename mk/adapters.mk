.PHONY: test-transformers-sdk test-sglang demo-vlm

test-transformers-sdk: .venvs/engines/.ready
	.venvs/engines/bin/python -m pytest tests/engines/transformers tests/engines/sdk \
		$(wildcard tests/e2e_mm/test_transformers*.py)

# SGLang compiles its hash on first use, and looks for ninja on the PATH.
test-sglang: .venvs/sglang/.ready
	PATH="$(CURDIR)/.venvs/sglang/bin:$$PATH" .venvs/sglang/bin/python -m pytest tests/engines/sglang

demo-vlm: .venvs/engines/.ready
	.venvs/engines/bin/python examples/demo_vlm.py
