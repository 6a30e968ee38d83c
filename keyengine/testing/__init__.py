"""A conformance kit for connectors and producers. docs/conformance.md is the guide."""

from keyengine.testing.cases import Pair, embedding_rows
from keyengine.testing.checks import ConformanceError, check_connector, check_producer

__all__ = ["ConformanceError", "Pair", "check_connector", "check_producer", "embedding_rows"]
