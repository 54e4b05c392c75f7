"""From the command line's text to the library's arguments."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

from retryledger.adapters.config.settings import load_config
from retryledger.cli import options
from retryledger.cli.groups import Group
from retryledger.cli.options import Key, Kind, any_of
from retryledger.domain.time import read_moment
from retryledger.ledger import Ledger
from retryledger.services.lookup import One, Select


def existing(db: str, config: Path | None) -> Ledger:
    """Open a ledger that has to exist already, so that a mistyped path does not create one."""
    return Ledger(db, config=load_config(config), create=False)


def moment(text: str | None, *, ages: bool = True) -> datetime | None:
    return None if text is None else read_moment(text, datetime.now(UTC) if ages else None)


def _one_job(
    url: Annotated[str, options.argument("URL", "A job's URL, or its id.")],
    kind: Kind = None,
    key: Key = None,
) -> One:
    return One.of(url=url, kind=kind, key=key)


def _filters(
    state: Annotated[
        list[str] | None, any_of("STATE", "Only queued, submitting, deferred, succeeded or failed.")
    ] = None,
    host: options.Hosts = None,
    kind: options.Kinds = None,
    key: Annotated[list[str] | None, any_of("KEY", "Only the job with this key.")] = None,
    tag: options.Tags = None,
    since: Annotated[
        str | None, options.moment("Only jobs whose latest event was at or after this time.")
    ] = None,
    until: Annotated[
        str | None, options.moment("Only jobs whose latest event was before this time.")
    ] = None,
) -> Select:
    period: dict[str, Any] = {"since": moment(since), "until": moment(until)}
    states = [name.lower() for name in state or ()]
    return Select.of(state=states, host=host, kind=kind, key=key, tag=tag, **period)


OneJob = Annotated[One, Group(_one_job)]
Filters = Annotated[Select, Group(_filters)]
Urls = Annotated[list[str] | None, options.argument("URL", "Jobs' URLs, or ids.")]


def selections(urls: list[str] | None, every: bool, filters: Select) -> list[Select]:
    """One URL can have many jobs, such as webhooks, and it takes --all to mean them all."""
    if urls and not every:
        return [One(url=url, **filters.given) for url in urls]
    return [Select.of(url=urls, **filters.given)]
