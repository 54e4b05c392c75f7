"""Moved."""

from retryledger.adapters.text import StrPath as StrPath
