"""Moves a store from one schema to the next. docs/migration.md is the operator's runbook."""

from keyengine.legacy.losses import lost_media
from keyengine.migration.ledger import Ledger
from keyengine.migration.reports import Report, Rollback, Status, Verification
from keyengine.migration.runner import Migration
from keyengine.migration.script import Context, Judge, Verdict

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
