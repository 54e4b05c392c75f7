"""The filter of the list of jobs, which also says what an action applies to."""

import re
import shlex
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from urllib.parse import unquote

from retryledger.adapters.config.settings import Config
from retryledger.adapters.store.queries import dashboard, jobs
from retryledger.adapters.store.queries.jobs import Condition, Where
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.job import State
from retryledger.domain.masking import MASK, UNKEYED, mask, secrets_in
from retryledger.domain.text import printable, shown_key, shown_url
from retryledger.domain.time import iso, read_moment
from retryledger.projections.tables import url_key
from retryledger.services import lookup
from retryledger.services.lookup import Select
from retryledger.web.actions import Trace
from retryledger.web.time_range import read_end
from retryledger.web.visit import Visit

_FLAGS = ("state", "kind", "host", "tag", "since", "until")
_IN_TURN = [State.QUEUED, State.SUBMITTING]


@dataclass(frozen=True)
class JobFilter:
    given: dict[str, str]
    """The parameters that have a value, as they were cleaned."""
    select: Select | None
    """As much of the filter as the command line could say too. None if it names one job."""
    where: Where
    observed: Where | None
    """The same for submissions that belong to no job, unless only a job can meet the filter."""
    exact: Condition | None
    """What a search matches exactly, which is listed first."""
    flags: str | None
    """The same selection on the command line, if that can make it."""


def job_filter(visit: Visit, *, stopping: bool = False) -> JobFilter:
    """A job that is being retried is queued and submitting by turns, so `stopping` takes both."""
    transaction, config, query = visit.transaction, visit.config, visit.query
    text = query.text("q", partial(_searchable, transaction))
    url, host = query.text("url", _exact), query.text("host", lookup.host_name)
    state, kind, tag, hold, line, id, acted, since, until = (
        query.text(name, printable if name in ("tag", "line") else shown_key)
        for name in ("state", "kind", "tag", "hold", "line", "job", "acted", "since", "until")
    )
    end = until and read_end(until, transaction.now)
    select = Select.of(
        state=_IN_TURN if stopping and state in _IN_TURN else state,
        kind=kind,
        host=host,
        tag=tag,
        since=since and read_moment(since, transaction.now),
        until=end,
    )
    exact = _exactly(transaction, config, text) if text else None
    search = _anywhere(text, exact) if text and exact else ("", None)
    where = Where(
        lookup.where(transaction, config, select).condition,
        *(search, ("url_key = ?", url), ("hold = ?", hold), ("id = ?", id)),
        ("id IN (SELECT job FROM rl_lines WHERE ordering_key = ?)", line),
        ("id = ANY(?)", list(Trace.parse(acted).jobs(transaction.session)) if acted else None),
    )
    given = query.kept
    on_host = dashboard.url_on(host) if host else ("", None)
    observed = Where(search, ("url_key = ?", url), ("kind = ?", kind), on_host)
    typed = given | ({"until": iso(end, "seconds")} if end else {})
    flags = " ".join(shlex.quote(f"--{name}={typed[name]}") for name in _FLAGS if name in given)
    return JobFilter(
        given=given,
        select=None if id else select,
        where=where,
        observed=None if given.keys() - {"q", "url", "kind", "host"} else observed,
        exact=exact,
        flags=None if given.keys() - set(_FLAGS) else flags or "--all",
    )


def _searchable(transaction: Transaction, text: str) -> str:
    """A pasted URL is masked as the stored one was, so it is found and never shown in full."""
    if not secrets_in(text):
        return printable(text)
    former = shown_url(text, UNKEYED)
    is_stored = dashboard.knows_url(transaction.session, former)
    return former if is_stored else shown_url(text, transaction.secret)


def _exact(key: str) -> str:
    """A long URL's key may be cut in the middle of a mask, which must not be masked again."""
    return printable(key if MASK in key else mask(key))


def _exactly(transaction: Transaction, config: Config, text: str) -> Condition:
    """A job's id or the start of it, its key, or its whole URL, with or without the scheme."""
    typed = [text] if "://" in text else [text, f"https://{text}", f"http://{text}"]
    ids, urls = lookup.ids_and_urls(transaction, config, Select(url=typed))
    ids += jobs.job_ids(transaction.session, lookup.where(transaction, config, Select(key=text)))
    return jobs.either(("id = ANY(?)", ids), ("url_key = ANY(?)", [text, *map(url_key, urls)]))


def _anywhere(text: str, exact: Condition) -> Condition:
    """Letters outside ASCII are stored percent-encoded in a path, and as typed in a host."""
    spellings = {shown_url(text) or text}
    if not unquote(text).isascii():
        spellings |= {text, shown_url(text.lower()), shown_url(text.capitalize())}
        scheme, host, rest = re.split(r"((?:(?<=://)|^(?!\w+://))[^/:]*)", text, maxsplit=1)
        spellings.add(scheme + host + shown_url(rest))
        with suppress(UnicodeError):
            spellings.add(scheme + host.encode("idna").decode() + shown_url(rest))
    # Only the start of a very long URL is in the column that is searched.
    sql, patterns = dashboard.containing(spelling[:400] for spelling in sorted(spellings))
    return f"({exact[0]} OR {sql})", (*exact[1], *patterns)
