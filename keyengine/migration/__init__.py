"""Moves a store from one schema to the next. docs/migration.md is the operator's runbook."""

from keyengine.migration.ledger import Ledger
from keyengine.migration.reports import Report, Rollback, Status, Verification
from keyengine.migration.runner import Migration
from keyengine.migration.script import Context, Judge, Verdict
from keyengine.phases import lost_media

__all__ = [
    "Context",
    "Judge",
    "Ledger",
    "Migration",
    "Report",
    "Rollback",
    "Status",
    "Verdict",
    "Verification",
    "lost_media",
]
