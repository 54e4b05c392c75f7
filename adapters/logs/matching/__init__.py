"""Stage 2: each line or record goes to the format that fits it, and becomes an entry."""
