"""The log formats, and telling which one a file is in."""
