"""The bytes behind keys: schema 2, its plain reference, and LMCache's schemas 0 and 1."""
