"""Probing URLs once: a worker on a throwaway ledger, so that it sees what a worker would."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from retryledger.adapters.config.kinds import Kind
from retryledger.adapters.config.settings import Config
from retryledger.domain.limits import HostLimits
from retryledger.domain.outcomes import SUCCESSES, Outcome
from retryledger.domain.policy import Policy
from retryledger.ledger import Ledger
from retryledger.services.enqueueing.enqueue import Checked, Request

_FOR_PROBES = (
    *("headers", "auth", "follow_redirects", "redirect_is_success", "max_reply_bytes"),
    *("check_blocked", "parse", "classify"),
)


@dataclass(frozen=True)
class UrlCheck:
    url: str
    healthy: bool
    outcome: Outcome
    status: int | None
    duration: float | None
    detail: str


def check(
    requests: Sequence[Checked], config: Config, timeout: float, concurrency: int
) -> list[UrlCheck]:
    """One GET to each URL itself. It never carries a body, so it submits nothing."""
    used = {request.kind for request in requests}
    probing = Config(
        policy=Policy.of(max_attempts=1, request_timeout=timeout, claim_timeout=timeout + 60),
        kinds={
            name: _probe(kind) if name in used else Kind() for name, kind in config.kinds.items()
        },
        hosts={
            # Every URL must be probed, so no reply may shut its host.
            name: HostLimits(
                rate=limits.rate,
                min_interval=limits.min_interval,
                max_in_flight=limits.max_in_flight,
                hold_on_none_remaining=False,
            )
            for name, limits in {"*": HostLimits(), **config.hosts}.items()
        },
        public_only=config.public_only,
        allow_link_local=config.allow_link_local,
        code_dir=config.code_dir,
    )
    probes = (Request(asked.payload.url, kind=asked.kind, if_new=True) for asked in requests)
    with Ledger(":memory:", config=probing) as ledger:
        receipts = ledger.enqueue_many(probes)
        ids = dict.fromkeys(receipt.job.id for receipt in receipts)
        while ledger.work(once=True, concurrency=concurrency).left.get("waiting"):
            # A probe gets no second try. The rest are waiting for a host's rate.
            ledger.pause(job for id in ids if (job := ledger.job(id)).submissions)
            if ledger.counts()["queued"]:
                time.sleep(1)
        jobs = [ledger.job(id) for id in ids]
    return [
        UrlCheck(job.url, r.outcome in SUCCESSES, r.outcome, r.status, r.duration, r.detail)
        for job in jobs
        if (r := job.last_reply)
    ]


def _probe(kind: Kind) -> Kind:
    # An endpoint's credentials and reply rules are not the URL's.
    kept = () if kind.endpoint else _FOR_PROBES
    return Kind(**{name: getattr(kind, name) for name in kept})
