"""Commands: each takes a job, the time and a policy, and returns the events that follow."""
