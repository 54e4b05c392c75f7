"""Stop, explain and bound HTTP resubmission loops.

__init__.pyi lists the public names. Each loads on first use, so that `retryledger.domain` and
`--help` stay light.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
