"""The former home of these names, until their callers have moved."""

from retryledger.projections.loops.analysis import analyse as analyse
from retryledger.projections.loops.verdicts import Loop as Loop
from retryledger.projections.loops.verdicts import WhatIf as WhatIf
