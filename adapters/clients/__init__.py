"""Hooks that put a guard beneath someone else's HTTP client."""
