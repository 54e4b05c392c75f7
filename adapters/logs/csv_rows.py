"""Moved to `files/`."""

from retryledger.adapters.logs.files.csv_rows import *  # noqa: F403
