.PHONY: test-keyed-cpu

# KeyedScheduler in a whole engine, beside a stock one. Its other tests run with vLLM's.
test-keyed-cpu: .venvs/vllm-cpu/.ready
	$(VLLM_TEST_ENV) .venvs/vllm-cpu/bin/python -m pytest -rP --show-capture=stdout \
		tests/engines/vllm/keyed/whole_engine.py
