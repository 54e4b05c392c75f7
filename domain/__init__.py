"""The pure model of a job: no I/O, clock or randomness.

Commands take a job, the time and a policy, and return a Step. Store its events wherever you
like, under a unique (job id, version), and `fold` them to get the job back.

To read the model, begin with job.py and events.py. Then machine.py says which event may happen,
evolve.py says what it changes, and commands/ decides which ones do happen.

__init__.pyi lists the public names. Each loads on first use, so that a command that only reads
logs does not build the machine.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
