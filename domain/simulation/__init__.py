"""Running the commands against a scenario, and searching them for the worst case."""
