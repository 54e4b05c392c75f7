"""Replaying, following and importing logs, and reporting on them."""
