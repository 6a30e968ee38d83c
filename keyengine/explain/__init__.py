"""Why two requests, or two configs, do not share a key. Nothing here shows a salt."""

from keyengine.explain.compare import explain, explain_against
from keyengine.explain.decode import describe_key
from keyengine.explain.explanation import Cause, Explanation

__all__ = ["Cause", "Explanation", "describe_key", "explain", "explain_against"]
