"""Counting what was sent."""
