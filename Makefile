PYTHON ?= python3
export PYTHON

# The engines report usage unless told not to, and must stay on loopback.
export DO_NOT_TRACK = 1
export HF_HUB_DISABLE_TELEMETRY = 1
export LMCACHE_TRACK_USAGE = false
export VLLM_NO_USAGE_STATS = 1
export VLLM_HOST_IP = 127.0.0.1
export GLOO_SOCKET_IFNAME = lo

BUILD_INPUTS := pyproject.toml setup.py $(wildcard keyengine/csrc/*)

.SECONDEXPANSION:
.PRECIOUS: .venvs/%/.ready
.venvs/%/.ready: $$(wildcard envs/$$*.txt envs/$$*.no-deps.txt) $(BUILD_INPUTS)
	envs/create $*

include $(wildcard mk/*.mk)
