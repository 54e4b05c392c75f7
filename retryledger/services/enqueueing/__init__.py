"""Asking for jobs: checking requests, and turning them into events."""
