"""The end of a purge: the rows that belong to no history, but name a host, a URL or a tag."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from retryledger.adapters.config.settings import Config
from retryledger.adapters.store import purge
from retryledger.adapters.store.guard_state import endpoint_key
from retryledger.adapters.store.queries import tags
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.time import to_micros
from retryledger.domain.urls import host_of
from retryledger.projections.footprint import Footprint
from retryledger.services.context import Context
from retryledger.services.lookup import Select


@dataclass
class Traces:
    """Where the requests of a purged tag, key or URL went."""

    urls: set[str] = field(default_factory=set)
    hosts: set[str] = field(default_factory=set)

    def add(self, footprint: Footprint) -> None:
        urls = footprint.url_keys()
        self.urls.update(urls)
        self.hosts.update(host_of(url, with_default_port=True) for url in urls)


def sweep(context: Context, subjects: Sequence[Select], traces: Traces) -> None:
    store, config = context.store, context.config
    lanes, now = store.read(lambda t: (purge.unused_lanes(t.session), to_micros(t.now)))

    def delete(transaction: Transaction) -> None:
        session = transaction.session
        purge.delete_lanes(session, lanes, now)
        if traces.urls:
            # Forgetting a host forgets its quota too, so one that is in use stays.
            in_use = _names(config, purge.lane_hosts(session)) | _configured(config)
            hosts = _names(config, traces.hosts) - in_use
            endpoints = {endpoint_key(url) for url in purge.uncounted(session, traces.urls)}
            purge.delete_limits(session, hosts, endpoints)
        for select in subjects:
            if select.tag is not None and select == Select(tag=select.tag):
                tags.release(session, select.tag)

    if lanes or subjects:
        store.write(delete)


def _names(config: Config, hosts: Iterable[str]) -> set[str]:
    """The names under which the hosts' limits are kept."""
    return {config.host_table.find(host).name for host in hosts}


def _configured(config: Config) -> set[str]:
    """A host that the configuration names stays, since it is not personal to anyone."""
    endpoints = filter(None, (kind.endpoint for kind in config.kinds.values()))
    return {*config.hosts, *_names(config, (host_of(e, with_default_port=True) for e in endpoints))}
