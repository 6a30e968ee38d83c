"""The ordered migration scripts. docs/writing-a-migration.md says how to add the next."""
