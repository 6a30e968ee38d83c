# Writes docs/benchmarks/lookup.md, and fails if a goal is missed.
.PHONY: bench-lookup
bench-lookup: .venvs/engines/.ready
	PYTHONHASHSEED=0 .venvs/engines/bin/python benchmarks/lookup.py docs/benchmarks/lookup.md
