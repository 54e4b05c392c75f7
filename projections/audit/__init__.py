"""The audit: what can be asked of the submissions, and what comes back."""
