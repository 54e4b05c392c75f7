"""Moved to adapters/config/addresses.py."""

from retryledger.adapters.config.addresses import Addresses, Refused, parse_url

Guard = Addresses
__all__ = ["Guard", "Refused", "parse_url"]
