"""Why two requests, or two configs, do not share a key. Nothing here shows a salt."""

from keyengine.explain.compare import explain
from keyengine.explain.decode import describe_key
from keyengine.explain.explanation import Cause, Explanation
from keyengine.explain.nearest import explain_against

__all__ = ["Cause", "Explanation", "describe_key", "explain", "explain_against"]
