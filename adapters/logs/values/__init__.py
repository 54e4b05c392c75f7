"""Stage 3: the text of each entry becomes times, statuses and durations."""
