"""The filter of the list of jobs, which also says what an action applies to."""

import re
import shlex
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import unquote

from retryledger.adapters.config.settings import Config
from retryledger.adapters.store.queries import dashboard, health, jobs
from retryledger.adapters.store.queries.jobs import Condition, Where
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.commands.enqueue import shown_key, shown_url
from retryledger.domain.text import printable
from retryledger.domain.time import read_moment
from retryledger.domain.urls import MASK, host_matches, mask, secrets_in
from retryledger.projections.read_models import url_key
from retryledger.services import lookup
from retryledger.services.audit import host_name
from retryledger.services.lookup import Select
from retryledger.web.pagination import Query

_FLAGS = ("state", "kind", "host", "tag", "since", "until")


@dataclass(frozen=True)
class JobFilter:
    given: dict[str, str]
    """The parameters that have a value, as they were cleaned."""
    where: Where
    observed: Where | None
    """The same for submissions that belong to no job, unless only a job can meet the filter."""
    exact: Condition | None
    """What a search matches exactly, which is listed first."""
    flags: str | None
    """The same selection on the command line, if that can make it."""


def job_filter(transaction: Transaction, config: Config, query: Query) -> JobFilter:
    text, url = query.text("q", _searchable), query.text("url", _exact)
    state, kind, tag, hold, id, since, until = (
        query.text(name, printable if name == "tag" else shown_key)
        for name in ("state", "kind", "tag", "hold", "job", "since", "until")
    )
    host = query.text("host", host_name)
    start, end = (read_moment(at, transaction.now) if at else None for at in (since, until))
    select = Select(state=state, kind=kind, tag=tag, since=start, until=end)

    exact = _exactly(transaction, config, text) if text else None
    search = _anywhere(text, exact) if text and exact else ("", None)
    on_host, through_endpoint = _on_host(transaction, host) if host else (("", None), False)
    where = Where(
        lookup.where(transaction, config, select).condition,
        *(search, on_host, ("url_key = ?", url), ("hold = ?", hold), ("id = ?", id)),
    )
    given = query.kept
    only_jobs = given.keys() - {"q", "url", "kind"}
    flags = " ".join(shlex.quote(f"--{name}={given[name]}") for name in _FLAGS if name in given)
    return JobFilter(
        given=given,
        where=where,
        observed=None if only_jobs else Where(search, ("url_key = ?", url), ("kind = ?", kind)),
        exact=exact,
        flags=None if through_endpoint or given.keys() - set(_FLAGS) else flags or "--all",
    )


def _searchable(text: str) -> str:
    """A pasted URL is masked as the stored one was, so it is found and never shown in full."""
    return shown_url(text) if secrets_in(text) else printable(text)


def _exact(key: str) -> str:
    """A long URL's key may be cut in the middle of a mask, which must not be masked again."""
    return printable(key if MASK in key else mask(key))


def _exactly(transaction: Transaction, config: Config, text: str) -> Condition:
    """A job's id or the start of it, its key, or its whole URL, with or without the scheme."""
    keyed = jobs.job_ids(transaction.session, lookup.where(transaction, config, Select(key=text)))
    typed = [text] if "://" in text else [text, f"https://{text}", f"http://{text}"]
    urls = {url_key(url) for each in typed for url in lookup.spellings(config, each, None)}
    sql, params = "id = ANY(?) OR url_key = ANY(?)", [keyed, sorted({text, *urls})]
    if re.fullmatch(r"[0-9a-f]{8,32}", text):
        return f"{sql} OR (id >= ? AND id < ?)", (*params, text, f"{text}g")
    return sql, tuple(params)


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


def _on_host(transaction: Transaction, host: str) -> tuple[Condition, bool]:
    """The jobs of a host and of the kinds that send to it, and whether there are such kinds."""
    session = transaction.session
    kinds = [kind for kind, endpoint in health.endpoints(session) if host_matches(host, endpoint)]
    own, params = jobs.job_filter(session, None, None, host).condition
    return (f"({own} OR kind = ANY(?))", (*params, kinds)), bool(kinds)
