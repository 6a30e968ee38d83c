.PHONY: test-transformers-sdk demo-vlm

test-transformers-sdk: .venvs/engines/.ready
	.venvs/engines/bin/python -m pytest tests/engines/transformers tests/engines/sdk \
		$(wildcard tests/e2e_mm/test_transformers*.py)

demo-vlm: .venvs/engines/.ready
	.venvs/engines/bin/python examples/demo_vlm.py
