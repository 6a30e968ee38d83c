OLD_LMCACHE_TARGETS := $(addprefix test-lmcache-,0.5.5 0.5.6)
OLD_LMCACHES := $(OLD_LMCACHE_TARGETS:test-%=.venvs/%/.overlay)

.PHONY: test-lmcache-old test-lmcache-across $(OLD_LMCACHE_TARGETS)

# An earlier LMCache is a folder in front of the engines' environment, so torch is installed once.
$(OLD_LMCACHES): .venvs/lmcache-%/.overlay: | .venvs/engines/.ready
	.venvs/engines/bin/python -m pip install --quiet --no-deps --upgrade --target $(@D) lmcache==$*
	@touch $@

test-lmcache-old: $(OLD_LMCACHE_TARGETS) test-lmcache-across

# The connectors' tests, with the census, on an earlier release.
$(OLD_LMCACHE_TARGETS): test-lmcache-%: .venvs/lmcache-%/.overlay .venvs/engines/.ready
	$(VLLM_TEST_ENV) PYTHONPATH="$(CURDIR)/.venvs/lmcache-$*" .venvs/engines/bin/python -m pytest \
		-W ignore::DeprecationWarning tests/engines/lmcache tests/e2e_mm/test_vllm_lmcache.py

# The releases' entries byte for byte, and clients with servers of another release.
test-lmcache-across: $(OLD_LMCACHES) .venvs/engines/.ready
	$(VLLM_TEST_ENV) .venvs/engines/bin/python -m pytest -W ignore::DeprecationWarning \
		tests/engines/lmcache/across_releases.py
