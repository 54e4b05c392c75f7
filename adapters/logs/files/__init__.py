"""Stage 1: a file becomes blocks of lines, or of records."""
