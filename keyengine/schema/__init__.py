"""The bytes behind schema 2 keys, and the plain reference that judges them."""
