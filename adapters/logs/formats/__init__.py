"""The log formats, each a file of data."""
