"""Moved."""

from retryledger.domain.sparing import moved_on as moved_on
from retryledger.domain.sparing import spared_in_bulk as spared_in_bulk
