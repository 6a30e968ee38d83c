"""The `keyengine` command."""
