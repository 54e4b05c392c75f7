"""All that is needed to make one page for one visitor."""

from dataclasses import dataclass
from typing import Any

from retryledger.adapters.config.settings import Config
from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.web.pagination import Query

Values = dict[str, Any]
"""What a template is given."""


@dataclass(frozen=True)
class Visit:
    transaction: Transaction
    config: Config
    query: Query
    show_replies: bool

    @property
    def session(self) -> Session:
        return self.transaction.session
