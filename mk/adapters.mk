.PHONY: test-transformers-sdk sweep-transformers demo-vlm

test-transformers-sdk: .venvs/engines/.ready
	.venvs/engines/bin/python -m pytest tests/engines/transformers tests/engines/sdk \
		$(wildcard tests/e2e_mm/test_transformers*.py)

# SWEEP may name model types, or hold --without-self-test.
sweep-transformers: .venvs/engines/.ready
	PYTHONPATH=tests HF_HUB_OFFLINE=1 .venvs/engines/bin/python -m engines.transformers.sweep $(SWEEP)

demo-vlm: .venvs/engines/.ready
	.venvs/engines/bin/python examples/demo_vlm.py
