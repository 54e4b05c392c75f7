"""From the lines of a log that are no requests to rows that the judge can take.

Lines that differ only in numbers, ids and quoted values share a template. Templates that fire
together, such as an error and its "trying again", tell of one event. Each event that is a failed
call or a retry becomes a row, in the shape of a submission.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

import polars as pl

from retryledger.domain.masking import mask
from retryledger.domain.text import storable
from retryledger.domain.urls import digest, normalise
from retryledger.projections.loops import causes, phrases
from retryledger.projections.loops.frames import CALLS, FAILED, SCHEMA, TIMED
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

_READ, _QUOTED = 700, 240  # characters of a line
_TEMPLATE = 160  # characters; what comes later is a dump that differs each time
_MOST_TEMPLATES, _MOST_SUBJECTS, _MOST_SHOWN = 200, 50, 5
_SHORTEST_CLAUSE = 15  # characters; a shorter one, such as "Error", says nothing of the call
_MOST_COUNTED = 20_000  # lines; a client has shown how it counts and waits long before
_TOGETHER = 0.7  # the share of a template's lines that must come with another's
_OFTEN = 0.25
_NEAR, _AT_ONCE = SECOND, SECOND // 20
_VALUES = r"""https?://\S+|\s/\S+|[\w.+-]*0[\w.:+-]*|'[^'\s]*'"""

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


@dataclass
class _Template:
    name: str
    lines: pl.DataFrame
    """In time order."""
    fails: bool
    retries: bool
    suspect: bool
    partners: list["_Template"] = field(default_factory=list)
    """Those that fire with it, and no more often."""

    @property
    def members(self) -> list["_Template"]:
        """Itself, and the partners that come with it often enough to say what it is."""
        return [
            self,
            *(it for it in self.partners if it.lines.height >= _OFTEN * self.lines.height),
        ]


class Messages:
    """What a log says beside its `requests`. A template counts from `fewest` lines."""

    def __init__(self, lines: pl.DataFrame, requests: pl.DataFrame, fewest: int) -> None:
        self._lines, self._fewest = _troubles(lines), fewest
        self._events: dict[str, list[str]] = {}
        self._echoes: list[str] = []
        self.requests = requests
        """With the cause of each failure, where only a message beside it gives that."""
        rows = [pl.DataFrame(schema=SCHEMA)]
        for event in _merged(_templates(self._lines, fewest)):
            members = event.members
            counted = any(it.fails for it in members) and any(it.retries for it in members)
            if not (counted or any(it.suspect for it in members)):
                continue
            tries, names = self._rows(event), [it.name for it in (event, *event.partners)]
            if self._echoes_requests(tries):
                self._echoes += names
            else:
                job = _continued(tries, rows[1:]) or f"message {digest(event.name, length=8)}"
                self._events.setdefault(job, []).extend(names)
                rows.append(tries.with_columns(job=pl.lit(job, pl.Categorical)))
        self.rows = pl.concat(rows, how="diagonal")
        """Submissions with one more column, `message`."""

    def unexplained(self, judged: Iterable[str]) -> tuple[int, tuple[Unexplained, ...]]:
        """How many lines tell of a failure outside these jobs, and the commonest of them."""
        told = [*self._echoes, *(name for job in judged for name in self._events.get(job, ()))]
        rest = self._lines.filter(
            pl.col("fails") | pl.col("suspect"), ~pl.col("template").is_in(told)
        )
        commonest = (
            rest.group_by("template")
            .agg(pl.first("message", "reason", "source", "line"), lines=pl.len())
            .sort("lines", "line", descending=[True, False])
            .head(_MOST_SHOWN)
            .select(_sentence(), "lines", "source", "line")
        )
        return rest.height, tuple(
            Unexplained(_quoted(text), *place) for text, *place in commonest.iter_rows()
        )

    def _rows(self, event: _Template) -> pl.DataFrame:
        lines = event.lines
        subject = _each(lines["message"], _subject(pl.first())).cast(pl.Categorical)
        rows = _once_each(lines.with_columns(payload=subject))
        for member in event.members:
            if member.retries:
                rows = _with_counts(rows, member)
        # Each subject that repeats is a loop of its own, so it is quoted in its own words.
        subjects = rows.group_by("payload").agg(pl.len(), at=_AT.get(pl.len() // 2))
        subjects = subjects.filter(pl.col("len") >= self._fewest).top_k(_MOST_SUBJECTS, by="len")
        own = [
            _described(event, rows.filter(pl.col("payload").eq_missing(payload), at == _AT))
            | {"payload": payload}
            for payload, _, at in subjects.iter_rows()
        ]
        usual = _described(event, rows.slice(rows.height // 2, 1))
        schema = {name: SCHEMA.get(name, pl.Categorical()) for name in usual} | {
            "payload": pl.Categorical()
        }
        described = pl.DataFrame([usual, *own], schema)
        places = rows.select("payload").join(
            described.with_row_index().slice(1), "payload", "left", nulls_equal=True,
            maintain_order="left",
        )  # fmt: skip
        if "attempt" not in rows.columns and any(member.retries for member in event.members):
            rows = rows.with_columns(attempt=pl.lit(0, pl.Int32))
        return (
            rows.drop("message", "reason", "template", "fails", "retries", "suspect")
            .hstack(described.drop("payload")[places["index"].fill_null(0)])
            .with_columns(
                kind=pl.lit(DEFAULT_KIND, pl.Categorical),
            )
        )

    def _echoes_requests(self, tries: pl.DataFrame) -> bool:
        """Whether these lines are about failed requests, which are judged in their place."""
        meanwhile = _AT.is_between(tries["at"][0] - _NEAR, tries["at"][-1] + _NEAR)
        failed = self.requests.select("at", "outcome", "source").filter(FAILED, TIMED, meanwhile)
        times = failed["at"].sort()
        if len(times) > 10 * tries.height or _near(tries["at"], times, _NEAR).mean() < _TOGETHER:  # type: ignore[operator]
            return False
        beside = FAILED & pl.col("wait").is_null() & _near(self.requests["at"], tries["at"], _NEAR)
        # A failure that merely falls among these lines must not take their words.
        urls = self.requests.filter(beside).group_by("url").len()
        beside &= pl.col("url").is_in(
            urls.filter(pl.col("len") >= tries.height / 2)["url"].implode()
        )
        words = pl.lit(tries["cause"][0], pl.Categorical)
        self.requests = self.requests.with_columns(
            cause=pl.when(beside).then(pl.col("cause").fill_null(words)).otherwise("cause")
        )
        return True


def _continued(tries: pl.DataFrame, others: list[pl.DataFrame]) -> str | None:
    """The job of an event that this one follows or precedes: the same call, with another error."""

    def call(rows: pl.DataFrame) -> str:
        return str(re.split(r": | - ", rows["url"][0])[0])

    for rows in others:
        apart = tries["at"][0] > rows["at"][-1] or tries["at"][-1] < rows["at"][0]
        if apart and call(rows) == call(tries) and len(call(rows)) > _SHORTEST_CLAUSE:
            return str(rows["job"][0])
    return None


def _each(values: pl.Series, compute: pl.Expr) -> pl.Series:
    """`compute` runs once for each distinct value, since a loop repeats its lines."""
    distinct = values.unique().to_frame()
    results = distinct.lazy().with_columns(result=compute).collect(engine="streaming")
    joined = values.to_frame().join(
        results, values.name, "left", nulls_equal=True, maintain_order="left"
    )
    return joined["result"]


def _sentence() -> pl.Expr:
    parts = [phrases.body(pl.col("message")), pl.col("reason")]
    return pl.concat_str(parts, separator=" | ", ignore_nulls=True).str.strip_chars_start(" |")


def _troubles(lines: pl.DataFrame) -> pl.DataFrame:
    """The lines that tell of a failure or a retry, each with its template and what that means."""
    lines = lines.select(
        "at",
        "source",
        "line",
        "level",
        message=pl.col("message").str.head(_READ),
        reason=_each(lines["continuation"], phrases.reason(pl.first()).str.head(_READ)),
    )
    # Digits go first, because that is cheap and leaves few lines for the costlier patterns.
    shape = pl.first().str.replace_all(r"[0-9][0-9a-fA-F-]*", "0")
    keys = ["level", "shape", "reason_shape"]
    lines = lines.with_columns(
        shape=_each(lines["message"], shape), reason_shape=_each(lines["reason"], shape)
    )
    line = pl.concat_str("level", "message", separator=" ", ignore_nulls=True)
    template = pl.col("sentence").str.replace_all("[0-9]+", "0").str.replace_all(_VALUES, "*")
    shapes = (
        lines.unique(keys, keep="first")
        .with_columns(sentence=_sentence())
        .with_columns(
            template=template.str.head(_TEMPLATE).cast(pl.Categorical),
            **phrases.meaning(line, pl.col("sentence")),
        )
        .filter(pl.col("fails") | pl.col("retries"))
        .select(*keys, "template", "fails", "retries", "suspect")
    )
    return lines.join(shapes, keys, nulls_equal=True, maintain_order="left").drop(keys)


def _templates(lines: pl.DataFrame, fewest: int) -> list[_Template]:
    """The commonest first. A line that two files both hold counts once."""
    lines = lines.filter(_AT != 0)
    if lines["source"].n_unique() > 1:
        nth = pl.int_range(pl.len()).over("source", "template", "at")
        lines = lines.filter(pl.struct("template", "at", nth=nth).is_first_distinct())
    counts = lines.group_by("template").len().filter(pl.col("len") >= fewest)
    kept = counts.top_k(_MOST_TEMPLATES, by="len")["template"]
    parts = lines.filter(pl.col("template").is_in(kept.implode())).partition_by("template")
    templates = [
        _Template(
            part["template"][0],
            part.sort("at", maintain_order=True),
            *part.select(pl.col("fails", "retries", "suspect").mean() > 0.5).row(0),
        )
        for part in parts
    ]
    return sorted(templates, key=lambda it: (-it.lines.height, not it.fails, it.lines["line"][0]))


def _merged(templates: list[_Template]) -> list[_Template]:
    """One template for each event, with the others that tell of it as its partners."""
    events: list[_Template] = []
    for template in templates:
        leader = next((event for event in events if _comes_with(template, event)), None)
        (leader.partners if leader else events).append(template)
    return events


def _comes_with(rarer: _Template, other: _Template) -> bool:
    times, others = rarer.lines["at"], other.lines["at"]
    if len(times) < _OFTEN * len(others) and not other.suspect:
        return False  # any line is near one of a flood
    reach = _NEAR
    # "Reconnecting" may come at the end of the wait, and not with the failure.
    if rarer.fails != other.fails and len(times) >= _TOGETHER * len(others):
        reach = max(reach, others.diff().median())  # type: ignore[assignment,type-var]
    return bool(
        _near(times.gather_every(len(times) // 1000 + 1), others, reach).mean() >= _TOGETHER
    )  # type: ignore[operator]


def _near(times: pl.Series, others: pl.Series, reach: float) -> pl.Series:
    """For each time, whether one of `others`, which are in order, is within reach."""
    return others.search_sorted(times - int(reach), "left") < others.search_sorted(
        times + int(reach), "right"
    )


def _subject(message: pl.Expr) -> pl.Expr:
    """A digest, since the words are unmasked and only have to differ from others."""
    found = message.str.extract_all(phrases.SUBJECT).list.first().str.strip_chars(" :,.'\")")
    return pl.when(found.is_not_null()).then(found.hash()).cast(pl.String)


def _once_each(lines: pl.DataFrame) -> pl.DataFrame:
    """Two handlers, or a wrapper and its caller, write each failure twice at one instant."""
    same = pl.col("payload").eq_missing(pl.col("payload").shift())
    again = (same & (_AT.diff() < _AT_ONCE)).fill_null(False)
    doubled = (again.mean() >= 0.4) & (_AT.diff().filter(~again).median() >= 2 * SECOND)
    return lines.filter(~again) if lines.select(doubled).item() else lines


def _with_counts(rows: pl.DataFrame, member: _Template) -> pl.DataFrame:
    """Add the try's number and the wait, if this template gives them and none has yet."""
    text = pl.concat_str("message", "reason", separator=" ", ignore_nulls=True)
    told = member.lines.head(_MOST_COUNTED).select("at", **phrases.counts(text))
    told = told.select(it for it in told if it.count() and it.name not in rows.drop("at").columns)
    if told.height == rows.height:  # one to one, which times in whole seconds could not show
        return rows.with_columns(it for it in told if it.name != "at")
    return rows.join_asof(told, on="at", strategy="nearest", tolerance=_NEAR)


def _described(event: _Template, example: pl.DataFrame) -> dict[str, object]:
    """The call, the quotation and the cause, from one line and those that came with it."""
    lines = [example.select("line", "fails", "message", "reason").head(1)]
    for partner in event.members[1:]:
        nearest = (partner.lines["at"] - example["at"][0]).abs().arg_min() or 0
        lines.append(partner.lines.select(lines[0].columns)[nearest])
    told = pl.concat(lines).sort("line").select("fails", sentence=_sentence())
    failures: list[str] = told.filter("fails")["sentence"].to_list()
    message = failures[0] if failures else told["sentence"][0]
    # The words that name a known cause say more than "request failed".
    cause = next(filter(causes.named_in, failures), message)
    call = phrases.call_in(" ".join([cause, *told["sentence"]]))
    return {
        "url": storable(mask(normalise(call.url), None)) if call.url else _quoted(message),
        "method": call.method,
        "status": call.status,
        "outcome": call.outcome.value,
        "message": _quoted(message),
        "cause": _quoted(cause) if failures else None,
    }


def _quoted(sentence: str) -> str:
    """Masked and short. A long sentence keeps its start, and the words that name its cause."""
    text = storable(sentence, 2 * _READ)
    if len(text) <= _QUOTED:
        return text
    named = causes.named_in(text)
    if named is None or named.end() < _QUOTED:
        return text[: _QUOTED - 1] + "…"
    return f"{text[: _QUOTED - 90]} … {text[named.start() - 50 : named.end() + 20]}"
