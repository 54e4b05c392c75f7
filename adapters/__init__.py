"""Databases, HTTP and files. Internal: only the names in docs/reference/api.md are stable."""
