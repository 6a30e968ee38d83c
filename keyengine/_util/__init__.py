"""Small helpers that know nothing of keys."""
