"""Limits on the size of a log and its parts. Each is far above what real logs need."""

MIB = 1 << 20

LINE_BYTES = 16 * MIB
NAME_BYTES = 32 * 1024
"""A URL, id or other name. Servers refuse URLs from about 8 KiB."""
JSON_DEPTH = 200
DOCUMENT_BYTES = 512 * MIB
"""A HAR, JSON or OPML document, which has to be in memory whole."""
EXPANDED_BYTES = 64 * 1024 * MIB
EXPANSION = 600
"""Times its compressed size, once past `EXPANSION_GRACE`. Identical lines gzip about 300-fold."""
EXPANSION_GRACE = 32 * MIB
