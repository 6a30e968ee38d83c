"""Schema 0 to 1. Text has the same keys in both, so no entry moves.

A schema 0 key holds 16 bits of a media id, too few to tell whose image an entry is. No schema 1 key
names such an entry, and the next script refuses to promote it, so it stays unread until pruned.
"""

from keyengine.migration import Context

FROM_SCHEMA = 0
TO_SCHEMA = 1


def plan(context: Context) -> None:
    context.note("The store has 16-bit media keys: its media entries are never served or promoted.")
