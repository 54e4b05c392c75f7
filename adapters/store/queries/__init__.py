"""The SQL that reads the projections."""
