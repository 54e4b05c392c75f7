"""Hooks that put a guard beneath someone else's HTTP client.

`retryledger run` imports a hook into every program that imports its library, so the hooks use
only the standard library, `intercepted` and each other.
"""
