"""From the command line's text to the library's arguments."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

from retryledger.adapters.config.settings import load_config
from retryledger.cli import options
from retryledger.cli.groups import OptionGroup
from retryledger.cli.options import Key, Kind, argument, value
from retryledger.domain.errors import InvalidInput
from retryledger.domain.time import read_moment
from retryledger.ledger import Ledger
from retryledger.services.lookup import One, Select

Texts = list[str] | None


def existing(db: str, config: Path | None) -> Ledger:
    """Open a ledger that has to exist already, so that a mistyped path does not create one."""
    return Ledger(db, config=load_config(config), create=False)


def moment(text: str | None, *, ages: bool = True) -> datetime | None:
    return None if text is None else read_moment(text, datetime.now(UTC) if ages else None)


def one_job(
    url: Annotated[str | None, argument("URL", "A job's URL, or its id.")] = None,
    kind: Kind = None,
    key: Key = None,
) -> One:
    if url is None and key is None:
        raise InvalidInput("name the job by its URL, its id or its --key")
    return One.of(url=url, kind=kind, key=key)


def _any_of(metavar: str, help: str) -> Any:
    return value(metavar, f"{help} Repeat it for any of several.", f"--{metavar.lower()}")


def _filters(
    state: Annotated[
        Texts, _any_of("STATE", "Only queued, submitting, deferred, succeeded or failed.")
    ] = None,
    host: Annotated[Texts, _any_of("HOST", "Only this host, on any port if none is given.")] = None,
    kind: Annotated[Texts, _any_of("KIND", "Only this kind.")] = None,
    key: Annotated[Texts, _any_of("KEY", "Only the job with this key.")] = None,
    tag: Annotated[Texts, _any_of("TAG", "Only this tag.")] = None,
) -> dict[str, Any]:
    states = [name.lower() for name in state or ()]
    return {"state": states, "host": host, "kind": kind, "key": key, "tag": tag}


def _active(
    since: Annotated[
        str | None, options.moment("Only jobs whose latest event was at or after this time.")
    ] = None,
    until: Annotated[
        str | None, options.moment("Only jobs whose latest event was before this time.")
    ] = None,
) -> dict[str, Any]:
    return {"since": moment(since), "until": moment(until)}


OneJob = Annotated[One, OptionGroup(one_job)]
Filters = Annotated[dict[str, Any], OptionGroup(_filters)]
Active = Annotated[dict[str, Any], OptionGroup(_active)]
Urls = Annotated[Texts, argument("URL", "Jobs' URLs, or ids.")]


def selections(urls: Texts, every: bool, filters: dict[str, Any]) -> list[Select]:
    """One URL can have many jobs, such as webhooks, and it takes --all to mean them all."""
    if urls and not every:
        return [One.of(url=url, **filters) for url in urls]
    return [Select.of(url=urls, **filters)]
