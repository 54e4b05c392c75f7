"""The audit: what can be asked of the submissions, and how each answer is defined.

`questions` has what is asked and `answers` what comes back. `auditor` gets from one to the other
through a `Reader`, which the store implements in SQL.
"""
