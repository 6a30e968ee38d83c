.PHONY: test-portable-cpu

# transformers and a whole vLLM engine serve each other's KV, with a small model from the hub.
test-portable-cpu: .venvs/vllm-cpu/.ready
	$(VLLM_TEST_ENV) TORCHDYNAMO_DISABLE=1 .venvs/vllm-cpu/bin/python -m pytest -rP \
		--show-capture=stdout tests/engines/vllm/whole_portable.py
