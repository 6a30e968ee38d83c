"""Replays a request log under schemas 0, 1 and 2, and counts the wrong hits of each."""

from keyengine.audit.page import to_html
from keyengine.audit.replay import audit
from keyengine.audit.report import Audit

__all__ = ["Audit", "audit", "to_html"]
