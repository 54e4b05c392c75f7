"""Finding loops among submissions and explaining them, for logs and the store alike.

`analysis.analyse` takes these steps:

1. Subjects. `messages` turns a log's other lines into rows, `guarded` does so with a guard's
   counts, and `sameness` joins requests that are one job although their URLs differ.
2. Stretches. `stretches` finds the runs of each subject that pass the `thresholds`.
3. Is it a loop? `judgement` asks `rhythm` whether a machine made it, and says so unless one of
   the `excuses` applies. `storms` looks across jobs.
4. Why? `patterns` names the kind of loop, `causes` what went wrong, and `estimates` the client's
   settings. `cases` puts these into the `verdicts`, and `scenarios` runs a policy against them.

`summary` words the verdicts. For `replay --follow`, `window` keeps what is worth judging again,
and `reports` tells each loop once.
"""
