"""From the lines of a log that are no requests to rows that the judge can take.

Each event that `templates` finds becomes a row in the shape of a submission.
"""

import re
from collections.abc import Iterable

import polars as pl

from retryledger.domain.masking import mask, mask_private
from retryledger.domain.text import storable
from retryledger.domain.urls import digest, normalise
from retryledger.projections.loops import causes, phrases
from retryledger.projections.loops.frames import CALLS, FAILED, SCHEMA, TIMED
from retryledger.projections.loops.templates import Template, coincide, events_of, near, troubles_of
from retryledger.projections.loops.verdicts import Unexplained
from retryledger.projections.submission import DEFAULT_KIND, SECOND

LINES = pl.Schema(
    {
        "at": pl.Int64(),
        "level": pl.String(),
        "message": pl.String(),
        "continuation": pl.String(),
        "source": pl.Categorical(),
        "line": pl.UInt32(),
    }
)
"""The lines that no format took. `continuation` is the untimed lines that follow one."""

_QUOTED = 240  # characters
_MOST_SUBJECTS, _MOST_SHOWN = 50, 5
_SHORTEST_CLAUSE = 15  # characters; a shorter one, such as "Error", says nothing of the call
_MOST_COUNTED = 20_000  # lines; a client has shown how it counts and waits long before
_AT_ONCE = SECOND // 20
_TOLD = ("line", "fails", "message", "continuation")
_DESCRIBED = {
    "message": pl.Categorical(),
    **{name: SCHEMA[name] for name in ("url", "method", "status", "outcome", "cause")},
}

_AT = pl.col("at")


def may_be_trouble(text: pl.Expr) -> pl.Expr:
    """A quick first test, which lets a reader drop most lines before it reads their times."""
    return text.str.contains_any(phrases.STEMS, ascii_case_insensitive=True)


def stored(frame: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """A ledger's requests, and the rows that an import made from messages. Those count no calls."""
    told = CALLS == 0
    if not frame.select(told.any()).item():
        return frame, frame.clear()
    return frame.filter(~told), frame.filter(told).with_columns(message=pl.coalesce("cause", "url"))


class Messages:
    """What a log says beside its `requests`. A template counts from `fewest` lines."""

    def __init__(self, lines: pl.DataFrame, requests: pl.DataFrame, fewest: int) -> None:
        self._lines = troubles_of(lines)
        self._events: dict[str, list[str]] = {}
        self._echoes: list[str] = []
        self.requests = requests
        """With the cause of each failure, where only a message beside it gives that."""
        rows = [pl.DataFrame(schema=SCHEMA)]
        for event in events_of(self._lines, fewest):
            tries = _rows_of(event, fewest)
            names = [it.name for it in (event, *event.partners)]
            if self._echoes_requests(tries):
                self._echoes += names
            else:
                job = _continued(tries, rows[1:]) or _job_of(event)
                self._events.setdefault(job, []).extend(names)
                rows.append(tries.with_columns(job=pl.lit(job, pl.Categorical)))
        self.rows = pl.concat(rows, how="diagonal")
        """Submissions with one more column, `message`."""

    def unexplained(self, judged: Iterable[str]) -> tuple[int, tuple[Unexplained, ...]]:
        """How many lines tell of a failure outside these jobs, and the commonest of them."""
        told = [*self._echoes, *(name for job in judged for name in self._events.get(job, ()))]
        rest = self._lines.filter(
            pl.col("fails") | pl.col("suspect"), ~pl.col("template").is_in([*told, ""])
        )
        commonest = (
            rest.group_by("template")
            .agg(pl.first("message", "continuation", "source", "line"), lines=pl.len())
            .sort("lines", "line", descending=[True, False])
            .head(_MOST_SHOWN)
            .select(phrases.SENTENCE, "lines", "source", "line")
        )
        return rest.height, tuple(
            Unexplained(_quoted(text), *place) for text, *place in commonest.iter_rows()
        )

    def _echoes_requests(self, tries: pl.DataFrame) -> bool:
        """Whether these lines are about failed requests, which are judged in their place."""
        meanwhile = _AT.is_between(tries["at"][0] - SECOND, tries["at"][-1] + SECOND)
        # In another file, the URL must be the same too, since one outage makes many loops.
        same = (pl.col(name).is_in(tries[name].unique().implode()) for name in ("source", "url"))
        related = FAILED & TIMED & pl.any_horizontal(same).fill_null(False)
        failed = self.requests.select("at", "outcome", "source", "url").filter(related, meanwhile)
        if failed.height > 10 * tries.height or not coincide(tries["at"], failed["at"].sort()):
            return False
        beside = related & pl.col("wait").is_null() & near(self.requests["at"], tries["at"])
        # A failure that merely falls among these lines must not take their words.
        meant = pl.col("beside") & (pl.col("beside").sum().over("url") >= tries.height / 2)
        words = pl.when(meant).then(pl.lit(tries["cause"][0], pl.Categorical))
        self.requests = (
            self.requests.with_columns(beside=beside)
            .with_columns(cause=pl.coalesce("cause", words))
            .drop("beside")
        )
        return True


def _rows_of(event: Template, fewest: int) -> pl.DataFrame:
    """Its tries. What each line is about, such as a URL or an order, stands as the payload."""
    subjects = event.lines.lazy().select(payload=_subject()).collect(engine="streaming")
    rows = _once_each(event.lines.hstack(subjects))
    for member in event.members:
        if member.retries:
            rows = _with_counts(rows, member)
    if re.search(phrases.RETRY_AFTER, rows["message"][0]):
        asked = pl.col("message").str.extract(phrases.RETRY_AFTER).cast(pl.Float64)
        rows = rows.with_columns(retry_after=asked)
    if any(member.retries for member in event.members):
        numbers = pl.col("attempt") if "attempt" in rows.columns else pl.lit(None, pl.Int32)
        rows = rows.with_columns(attempt=numbers.fill_null(0))
    # Each subject that repeats is a loop of its own, so it is quoted in its own words.
    common = rows["payload"].value_counts().filter(pl.col("count") >= fewest)
    own = common.top_k(_MOST_SUBJECTS, by="count")["payload"]
    nth = pl.col("payload").replace_strict(own, range(len(own)), default=len(own))
    rows = rows.with_columns(nth=nth)
    examples = rows.group_by("nth").agg(pl.col("at", *_TOLD).get(pl.len() // 2)).sort("nth")
    described = pl.DataFrame(list(map(_described, _with_partners(examples, event))), _DESCRIBED)
    return (
        rows.select(name for name in rows.columns if name in SCHEMA)
        .hstack(described[rows["nth"]])
        .with_columns(
            pl.col("payload").cast(pl.String).cast(pl.Categorical),
            kind=pl.lit(DEFAULT_KIND, pl.Categorical),
        )
    )


def _job_of(event: Template) -> str:
    return f"message {digest(storable(event.name), length=8)}"


def _continued(tries: pl.DataFrame, others: list[pl.DataFrame]) -> str | None:
    """The job of an event that this one follows or precedes: the same call, with another error."""

    def call(rows: pl.DataFrame) -> str:
        return str(re.split(r": | - ", rows["url"][0])[0])

    for rows in others:
        apart = tries["at"][0] > rows["at"][-1] or tries["at"][-1] < rows["at"][0]
        if apart and call(rows) == call(tries) and len(call(rows)) > _SHORTEST_CLAUSE:
            return str(rows["job"][0])
    return None


def _subject() -> pl.Expr:
    """A digest, since the words are unmasked and only have to differ from others."""
    found = phrases.MESSAGE.str.extract(phrases.SUBJECT, 0).str.strip_chars(" :,.'\")")
    return pl.when(~found.str.contains(phrases.EACH_TRY)).then(found.hash())


def _once_each(lines: pl.DataFrame) -> pl.DataFrame:
    """Two handlers, or a wrapper and its caller, write each failure twice at one instant."""
    same = pl.col("payload").eq_missing(pl.col("payload").shift())
    again = (same & (_AT.diff() < _AT_ONCE)).fill_null(False)
    doubled = (again.mean() >= 0.4) & (_AT.diff().filter(~again).median() >= 2 * SECOND)
    return lines.filter(~again) if lines.select(doubled).item() else lines


def _with_counts(rows: pl.DataFrame, member: Template) -> pl.DataFrame:
    """Add the try's number and the wait, if this template gives them and none has yet."""
    text = pl.concat_str(phrases.MESSAGE, "continuation", separator=" ", ignore_nulls=True)
    told = member.lines.head(_MOST_COUNTED).select("at", **phrases.counts(text))
    told = told.select(it for it in told if it.count() and it.name not in rows.drop("at").columns)
    if told.height == rows.height:  # one to one, which times in whole seconds could not show
        return rows.with_columns(it for it in told if it.name != "at")
    return rows.join_asof(told, on="at", strategy="nearest", tolerance=SECOND)


def _with_partners(examples: pl.DataFrame, event: Template) -> list[pl.DataFrame]:
    """For each of these lines, its sentence and those that came with it, in the log's order."""
    times = examples.select("nth", "at").sort("at")
    partners = (
        times.join_asof(partner.lines.select("at", *_TOLD), on="at", strategy="nearest")
        for partner in event.members[1:]
    )
    lines = pl.concat([examples, *partners]).sort("nth", "line")
    return lines.select("nth", "fails", sentence=phrases.SENTENCE).partition_by("nth")


def _described(told: pl.DataFrame) -> dict[str, object]:
    """The call, the quotation and the cause, from the sentences of one event."""
    failures: list[str] = told.filter("fails")["sentence"].to_list()
    message = failures[0] if failures else told["sentence"][0]
    # The words that name a known cause say more than "request failed".
    cause = named.string if (named := causes.named_in(*failures)) else message
    call = phrases.call_in(" ".join([cause, *told["sentence"]]))
    return {
        "url": _masked(call.url) if call.url else _quoted(message),
        "method": call.method,
        "status": call.status,
        "outcome": call.outcome.value,
        "message": _quoted(message),
        "cause": _quoted(cause) if failures else None,
    }


def _masked(url: str) -> str:
    """A key in its path is hidden, as it is in the quotation. A UUID still tells jobs apart."""
    url = mask(normalise(url), None)
    return storable(re.sub(r"(?<=[^/]/)\w+", lambda word: mask_private(word[0]), url))


def _quoted(sentence: str) -> str:
    """Masked and short. A long sentence keeps its start, and its cause or else its end."""
    text = storable(mask_private(_said_once(sentence)), 2 * phrases.READ)
    if len(text) <= _QUOTED:
        return text
    end = len(text)
    if named := causes.named_in(text):  # errors wrap each other, and the root comes last
        end = min(end, max(it.end() for it in named.re.finditer(text)) + 45)
    if end < _QUOTED:
        return _up_to(text, _QUOTED - 2)
    tail = re.sub(r"^\S{0,30}\s", "", _up_to(text, end)[-_QUOTED // 2 :])
    return f"{_up_to(text, _QUOTED - len(tail) - 3)} {tail}"


def _up_to(text: str, end: int) -> str:
    return text if end >= len(text) else re.sub(r"\s\S{0,30}$", "", text[:end]) + " …"


def _said_once(sentence: str) -> str:
    """Without a traceback's error or a JSON dump that only repeats the message."""
    said, *more = re.split(r' \| | \{"', sentence, maxsplit=1)
    ending, rest = re.sub(r"\W", "", said)[-20:], re.sub(r"\W", "", "".join(more))
    named = causes.named_in(said, sentence)
    repeats = len(ending) > 10 and ending in rest
    return said if repeats and (named is None or named.string == said) else sentence
