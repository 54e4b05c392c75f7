"""Moved."""

from retryledger.domain.sparing import is_live as is_live
from retryledger.domain.sparing import outlives_its_age as outlives_its_age
