"""Playing a scenario to someone's own client."""
