"""Moved to control.py."""

from retryledger.domain.commands.control import reject

give_up = reject
