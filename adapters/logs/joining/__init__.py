"""Stage 4: the entries about one request become one submission, and its job is named."""
