"""Limits on the size of a log's parts. Each is far above what real logs need."""

MIB = 1 << 20

LINE_BYTES = 16 * MIB
NAME_BYTES = 32 * 1024
"""A URL, id or other name. Servers refuse URLs from about 8 KiB."""
DOCUMENT_BYTES = 512 * MIB
"""A HAR or JSON document, which has to be in memory whole."""
PADDING_BYTES = 1024 * MIB
"""NUL bytes, which a crash leaves at the end of a log and rotation by truncating at its start."""
