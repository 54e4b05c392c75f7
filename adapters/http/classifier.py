"""Classifying a reply. None is ever ignored: what is not understood is `unexpected`."""

import asyncio
import json
from dataclasses import dataclass
from pathlib import Path

import httpx
from defusedxml import ElementTree

from retryledger.adapters.config.hooks import call, described, load_hook
from retryledger.adapters.config.kinds import LOCATION, Kind
from retryledger.adapters.http.block_pages import block_page
from retryledger.domain.outcomes import Outcome, outcome_of

_PARSERS = {"json": json.loads, "xml": ElementTree.fromstring}
_NOT_A_REPLY = (Outcome.UNKNOWN, Outcome.CLAIM_EXPIRED)


@dataclass(frozen=True)
class Verdict:
    """What a classifier returns when an outcome's name is not enough."""

    outcome: Outcome | str
    detail: str = ""
    """Goes into an event, so keep secrets out of it."""
    ticket: str | None = None
    """With `pending`: what fills {ticket} in the kind's poll URL."""
    retry_after: float | None = None
    """Seconds, where the server says so in the body. Otherwise the header is used."""


class Judge:
    def __init__(self, kind: Kind, code_dir: Path | None) -> None:
        self._kind = kind
        parse = _PARSERS.get(kind.parse, kind.parse) if isinstance(kind.parse, str) else kind.parse
        self._parse, self._classify, self._classify_poll = (
            None if hook is None else load_hook(hook, code_dir)  # type: ignore[arg-type]
            for hook in (parse, kind.classify, kind.classify_poll or kind.classify)
        )
        self.reads_body = bool(self._parse or self._classify_poll or kind.check_blocked)

    def by_status(self, response: httpx.Response, *, polling: bool) -> Verdict:
        if response.status_code == 202 and polling:
            return Verdict(Outcome.PENDING)
        if response.status_code == 202 and self._kind.poll == LOCATION:
            if location := response.headers.get("location"):
                return Verdict(Outcome.PENDING, ticket=str(response.url.join(location)))
            return Verdict(Outcome.UNEXPECTED, "accepted, but with no Location to poll")
        return Verdict(outcome_of(response.status_code))

    async def by_content(self, response: httpx.Response, *, polling: bool) -> Verdict:
        if classify := self._classify_poll if polling else self._classify:
            try:
                said = await call(classify, response)
                if said is not None:
                    return self._checked(said, polling)
            except Exception as error:
                # A proxy's error page breaks most classifiers, yet its status is plain enough.
                if response.status_code < 400:
                    return Verdict(Outcome.UNEXPECTED, f"the classifier failed: {described(error)}")
        verdict = self.by_status(response, polling=polling)
        walled = self._kind.check_blocked and response.status_code in (200, 202, 403, 503)
        if walled and (wall := await asyncio.to_thread(block_page, response)):
            return Verdict(Outcome.BLOCKED, wall)
        if self._parse and verdict.outcome == Outcome.OK and response.status_code not in (204, 304):
            try:
                await call(self._parse, response.content)
            except Exception as error:
                return Verdict(Outcome.PARSING, described(error))
        return verdict

    def _checked(self, said: object, polling: bool) -> Verdict:
        verdict = said if isinstance(said, Verdict) else Verdict(str(said))
        if Outcome(verdict.outcome) in _NOT_A_REPLY:
            raise ValueError(f"{verdict.outcome} cannot be the outcome of a reply")
        pollable = polling or (verdict.ticket is not None and self._kind.poll)
        if verdict.outcome == Outcome.PENDING and not pollable:
            raise ValueError("`pending` needs a ticket, and a `poll` setting on the kind")
        return verdict
