"""Finding loops among submissions and explaining them, for logs and the store alike."""
