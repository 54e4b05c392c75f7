"""Moved to `files/`."""

from retryledger.adapters.logs.files.source import *  # noqa: F403
