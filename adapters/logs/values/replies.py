"""What a log's status, outcome and error columns say about a reply."""

import re
from collections.abc import Mapping

import polars as pl

from retryledger.adapters.logs.frames import column_or_null, once_each
from retryledger.domain.outcomes import FAILURES, Outcome, logged_outcome_of
from retryledger.projections.loops.frames import OUTCOME

_REPLY = pl.Schema({"status": pl.Int16(), "outcome": OUTCOME, "reply": pl.String()})
_STATUS = re.compile(r"(?:HTTP(?:/[0-9.]+)? )?(0{1,3}|-1|[1-9][0-9]{2})(?:[.,]0+)?(?:[ :,].*)?")
_WORDS = {
    word: outcome
    for outcome, words in (
        (Outcome.OK, "success succeeded successful done complete completed delivered sent"),
        (Outcome.OK, "true t yes y 1"),
        (Outcome.UNEXPECTED, "fail failed failure error errored err exception dead retry retrying"),
        (Outcome.UNEXPECTED, "false f no n 0"),
        (Outcome.HTTP_429, "rate_limited ratelimited throttled"),
    )
    for word in words.split()
} | {outcome.value: outcome for outcome in Outcome}
_NETWORK_ERRORS = (
    ("(?i)time[ds]?[ _-]?out|deadline|took longer than", Outcome.TIMEOUT),
    ("(?i)connect|ECONN|refused|unreachable|resol[uv]|dns|ssl|tls|net::ERR_", Outcome.CONNECTION),
)
# How requests, httpx, urllib, aiohttp and the SDKs word a status. A bare number may be a port.
_STATUS_IN_ERROR = (
    r"(?:Error code: |HTTP Error |(?:Client|Server) error '|ClientResponseError[:(] ?|"
    r"[Ss]tatus(?:[ _][Cc]ode)?[=: ]+|too many )([45][0-9]{2})(?-u:\b)"
    r"|(?-u:\b)([45][0-9]{2}) (?:Client|Server) Error"
)


def with_reply(raw: pl.DataFrame, outcomes: Mapping[str, str]) -> pl.DataFrame:
    """Add `status`, `outcome`, and `reply`, the words that those were read from.

    `outcomes` gives the statuses and words to which a format gives a meaning of its own.
    """
    said = raw.with_columns(column_or_null(raw, "status"))
    said = said.select(name for name in ("status", "outcome") if name in said.columns)
    if "error" in raw.columns:
        said = said.with_columns(error=once_each(raw["error"], _signs))
    # A log words its replies in few ways, and each is read once.
    ways = said.hash_rows()
    firsts = ways.arg_unique()
    replies = [_reply(outcomes, **words) for words in said[firsts].iter_rows(named=True)]
    meanings = pl.DataFrame(replies, _REPLY, orient="row")
    return raw.with_columns(meanings[ways.replace_strict(ways[firsts], range(len(firsts)))])


def _signs(errors: pl.Series) -> pl.Expr:
    """Each error cut down to what decides an outcome, since a log may hold millions of them."""
    error, status = pl.lit(errors), errors.str.extract_groups(_STATUS_IN_ERROR).struct.unnest()
    return pl.coalesce(
        *status,
        *(pl.when(error.str.contains(sign)).then(pl.lit(it.value)) for sign, it in _NETWORK_ERRORS),
        pl.when(~error.str.contains(r"^(?i:false|0|\{\}|\[\]|<nil>)$")).then(pl.lit("error")),
    )


def _reply(
    own: Mapping[str, str],
    status: str | None = None,
    outcome: str | None = None,
    error: str | None = None,
) -> tuple[int | None, Outcome | None, str | None]:
    meant = own.get(outcome or status or "", outcome)
    if meant and meant != outcome and meant.isdigit():
        status, meant = meant, None
    if error and error.isdigit():
        status, error = status or error, "error"
    return *_read(status, meant, error), outcome or status


def _read(
    status: str | None, outcome: str | None, error: str | None
) -> tuple[int | None, Outcome | None]:
    """The HTTP status, and the outcome: None if the words mean nothing to us."""
    found = _STATUS.fullmatch((status or "").strip())
    code = int(found[1]) if found and int(found[1]) > 0 else None
    words = [word for word in (outcome, None if found else status) if word]
    said = next(filter(None, (_meaning(word, guess=code is None) for word in words)), None)
    if said is None and error:
        said = _network_error(error) or (None if code else Outcome.UNEXPECTED)
    by_status = logged_outcome_of(code)
    if said is None:
        return code, None if words and not found else by_status
    # "failed" says less than a 503 does, and "done" does not undo one.
    if by_status in FAILURES and said in (Outcome.UNEXPECTED, Outcome.OK):
        named = outcome == said.value and (said != Outcome.OK)
        return code, said if named else by_status
    if said == Outcome.UNEXPECTED and error:
        return code, _network_error(error) or said
    return code, said


def _network_error(text: str) -> Outcome | None:
    return next((outcome for sign, outcome in _NETWORK_ERRORS if re.search(sign, text)), None)


def _meaning(word: str, *, guess: bool) -> Outcome | None:
    known = _WORDS.get(re.sub("[ -]", "_", word.strip().lower()))
    if known or not guess:
        return known
    found = _STATUS.fullmatch(word)
    return logged_outcome_of(max(0, int(found[1]))) if found else _network_error(word)
