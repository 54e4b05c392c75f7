"""What a log's status, outcome and error columns say about a reply."""

import re
from collections.abc import Mapping

import polars as pl

from retryledger.domain.outcomes import FAILURES, Outcome, logged_outcome_of
from retryledger.projections.loops.frames import OUTCOME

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
    present: list[str] = [name for name in ("status", "outcome") if name in raw.columns]
    if "error" in raw.columns:
        raw = raw.with_columns(sign=_signs(raw["error"]))
        present.append("sign")
    if not present:
        raw, present = raw.with_columns(status=pl.lit(None, pl.String)), ["status"]
    if present == ["status"] and raw["status"].str.len_bytes().eq(3).all(ignore_nulls=False):
        codes = raw["status"].cast(pl.UInt16, strict=False)
        if codes.is_between(100, 999).all(ignore_nulls=False):  # most logs: no text to compare
            raw = raw.with_columns(codes)
    distinct = raw.select(present).unique()
    replies = []
    for row in distinct.cast(pl.String).iter_rows(named=True):
        status, outcome, error = row.get("status"), row.get("outcome"), row.get("sign")
        word = outcomes.get(outcome or status or "", outcome)
        if word and word != outcome and word.isdigit():
            status, word = word, None
        if error and error.isdigit():
            status, error = status or error, "error"
        replies.append((*read_reply(status, word, error), outcome or status))
    schema = pl.Schema({"code": pl.Int16(), "meaning": OUTCOME, "reply": pl.String()})
    meanings = distinct.hstack(pl.DataFrame(replies, schema=schema, orient="row"))
    joined = raw.join(meanings, present, "left", nulls_equal=True, maintain_order="left")
    return joined.drop(present).rename({"code": "status", "meaning": "outcome"})


def _signs(errors: pl.Series) -> pl.Series:
    """Each error cut down to what decides an outcome, since a log may hold millions of them."""
    distinct = errors.drop_nulls().unique()
    error = pl.first()
    status = error.str.extract_groups(_STATUS_IN_ERROR).struct
    sign = pl.coalesce(
        status[0],
        status[1],
        *(pl.when(error.str.contains(sign)).then(pl.lit(it.value)) for sign, it in _NETWORK_ERRORS),
        pl.when(~error.str.contains(r"^(?i:false|0|\{\}|\[\]|<nil>)$")).then(pl.lit("error")),
    )
    signs = distinct.to_frame().select(sign).to_series()
    return errors.replace_strict(distinct, signs, default=None, return_dtype=pl.String)


def read_reply(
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
