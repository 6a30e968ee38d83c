"""LMCache's own keys, schemas 0 and 1, and the phases in which a store moves away from them."""
