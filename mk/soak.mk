.PHONY: soak

# Random requests against an independent notion of identity; see docs/soak.md.
soak: .venv/.test
	PYTHONPATH=tests .venv/bin/python -m soak $(SOAK)
