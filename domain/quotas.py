"""Moved."""

from retryledger.domain.limits import Rate as Rate
from retryledger.domain.standing import Window as Window
