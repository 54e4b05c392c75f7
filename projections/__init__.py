"""What the events add up to. Internal: only the names in docs/reference/api.md are stable."""
