"""The files that users hand over or ask for, other than logs."""
