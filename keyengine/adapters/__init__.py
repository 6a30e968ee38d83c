"""Adapters turn a serving engine's request into a `Request`. Each imports its engine lazily."""
