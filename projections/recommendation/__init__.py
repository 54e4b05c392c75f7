"""From a log's loops and storms to retry settings that can be pasted."""
