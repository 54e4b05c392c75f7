"""Erasing, purging, exporting and importing."""
