"""What was sent: by workers, by guarded clients, and by the systems whose logs were imported."""

from collections.abc import Iterable
from datetime import datetime

from retryledger.adapters.config.settings import Config
from retryledger.adapters.store.queries.audit import SqlReader
from retryledger.domain.commands.enqueue import shown_key
from retryledger.domain.errors import InvalidInput
from retryledger.domain.text import printable
from retryledger.domain.time import to_micros, utc
from retryledger.domain.urls import host_of
from retryledger.projections.audit import auditor
from retryledger.projections.audit.answers import Audit as Audit
from retryledger.projections.audit.answers import Group as Group
from retryledger.projections.audit.questions import Question, Scope, groupings, quota_of
from retryledger.services import lookup
from retryledger.services.context import Context


def scope_of(
    config: Config,
    since: datetime | None = None,
    until: datetime | None = None,
    *,
    url: str | None = None,
    host: str | None = None,
    kind: str | None = None,
    client: str | None = None,
    tag: str | None = None,
    outcome: str | None = None,
    status: int | None = None,
) -> Scope:
    """A user's filters, spelt as the store spells what they name. `url` may be a job's id."""
    given = {"url": url, "host": host, "kind": kind, "client": client, "tag": tag}
    for name, text in given.items():
        # An unset variable in a script must not pass a quota check by matching nothing.
        if text is not None and not (isinstance(text, str) and text.strip()):
            raise InvalidInput(f"the filter `{name}` must be text, and cannot be empty")
    job = url if url and lookup.is_id(url) else None
    # A queue's task has a name where a request has a URL.
    urls = {*lookup.spellings(config, url, kind), shown_key(url)} if url and not job else None
    return Scope(
        since=_micros(since),
        until=_micros(until),
        url=tuple(sorted(urls)) if urls else None,
        job=job,
        host=host and host_name(host),
        kind=kind and printable(kind),
        client=client and printable(client),
        tag=tag and printable(tag),
        outcome=outcome and str(outcome),
        status=status,
    )


def host_name(text: str) -> str:
    """A host as it is stored, from its name or from a pasted URL."""
    return printable(host_of(text) if "://" in text else text.strip().lower())


def ask(
    context: Context,
    scope: Scope,
    by: str | Iterable[str],
    top: int,
    quota: str | None = None,
    compare: datetime | None = None,
) -> Audit:
    limit = None if quota is None else quota_of(quota)
    question = Question(scope, groupings(by), top, limit, _micros(compare))
    return context.store.read(
        lambda t: auditor.answer(SqlReader(t.session), question, to_micros(t.now))
    )


def _micros(moment: datetime | None) -> int | None:
    if not isinstance(moment, datetime | None):
        raise InvalidInput(f"{moment!r} is not a time; pass a datetime with a time zone")
    return None if moment is None else to_micros(utc(moment))
