"""Fair turns: how one worker shares its slots among hosts, or among tags."""

import time
from collections import Counter

from retryledger.adapters.store.queries.due import ReadyJob

# A name gets another slot only while it has fewer than this many for each that is free. One that
# is silent thus stops at a third of the slots. One that answers may start to hang at any moment,
# so it stops at half, or at 16 in 17 if no other name has been sent anything lately.
_SHARE_IF_SILENT = 0.5
_SHARE_IF_ANSWERING = 1
_SHARE_IF_ALONE = 16
_ANSWER_REMEMBERED = 2.0  # seconds
_OTHERS_REMEMBERED = 600.0
_TURNS_REMEMBERED = 1000


class Turns:
    """It is changed only between calls to the store, so the store's thread may read it."""

    def __init__(self) -> None:
        self._busy: Counter[str] = Counter()
        self._served: dict[str, int] = {}
        """For each name, the number of the latest request that it was sent. Oldest first."""
        self._answered_at: dict[str, float] = {}
        self._count = 0
        self._shared_until = 0.0

    def started(self, name: str) -> None:
        if self._served.get(name, 0) != self._count:  # the latest request went to another name
            self._shared_until = time.monotonic() + _OTHERS_REMEMBERED
        self._busy[name] += 1
        self._count += 1
        self._served.pop(name, None)
        self._served[name] = self._count
        if len(self._served) > _TURNS_REMEMBERED:
            del self._served[next(iter(self._served))]

    def ended(self, name: str, *, answered: bool) -> None:
        self._busy[name] -= 1
        if answered:
            self._answered_at[name] = time.monotonic()
        else:
            self._answered_at.pop(name, None)

    def forget_old(self) -> None:
        since = time.monotonic() - _ANSWER_REMEMBERED
        self._busy = +self._busy
        self._answered_at = {name: at for name, at in self._answered_at.items() if at > since}

    def may_have(self, name: str, free: int, picked: int = 0) -> bool:
        """Whether it may have one of the free slots, beside those just picked for it."""
        share = _SHARE_IF_SILENT
        if name in self._answered_at:
            is_shared = time.monotonic() < self._shared_until
            share = _SHARE_IF_ANSWERING if is_shared else _SHARE_IF_ALONE
        return not name or self._busy.get(name, 0) + picked < share * free

    def deal(self, candidates: list[ReadyJob], names: list[str]) -> list[ReadyJob]:
        """Within a priority, first the name with the fewest in flight, then the longest waiting."""
        if len(set(names)) < 2:
            return candidates
        busy, keys = self._busy.copy(), []
        for place, (candidate, name) in enumerate(zip(candidates, names, strict=True)):
            keys.append((candidate.rank, busy[name], self._served.get(name, 0), place))
            busy[name] += 1
        return [candidates[key[-1]] for key in sorted(keys)]
