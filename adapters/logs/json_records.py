"""Moved to `files/`."""

from retryledger.adapters.logs.files.json_records import *  # noqa: F403
