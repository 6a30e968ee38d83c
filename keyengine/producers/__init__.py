"""Producers turn a request's identity into extra keys. docs/producers.md is the guide."""
