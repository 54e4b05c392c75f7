"""The lines and records that no format took, as the messages in which loops are looked for."""

import polars as pl

from retryledger.adapters.logs.fields import plain
from retryledger.adapters.logs.files.records import Records
from retryledger.adapters.logs.frames import TEXT, column_or_null, in_order, split, stacked
from retryledger.adapters.logs.matching.rules import VALUE
from retryledger.adapters.logs.values.spellings import ANY_TIME, TIMED_LINE, without_lead
from retryledger.projections.loops.messages import may_be_trouble

# The names under which a record says more than its message does, without punctuation.
_LEVELS = "level levelname severity severitytext loglevel lvl l recordlevelname"
_STACKS = "stack stacktrace excinfo exctext traceback x errstack errorstack errorstacktrace"
_DETAILS = (
    "error err exception cause reason errormessage errmessage exceptionmessage errormsg errortype "
    "errtype errorcode errcode code status statuscode method url uri endpoint attempt retries"
)
_PINO_LEVELS = {"20": "DEBUG", "30": "INFO", "40": "WARN", "50": "ERROR", "60": "FATAL"}

_FRAME = (
    r'(?:^\s*|\s\s|\t)(?:at [\w<$/]|File ".*", line |\.\.\. [0-9]+ )'
    r"|^\s*(?:from )?\S+\.rb:[0-9]+:in |^#[0-9]+ [/\[{A-Z]"
)
_WITH_ITS_MARKS = rf'\[(?:{ANY_TIME})\]|\((?:{ANY_TIME})\)|(?:[a-z]+="?)?(?:{ANY_TIME})"?'
_INDENTED = r"^(?:\s|$)"
_SHORT_RUN = 5
_LONGEST_TRACE = 400
_KEPT_LINES = 3
_CHARS = 1000
_LINE, _TIMED = pl.col("line"), pl.col("timed")


def remark_names(records: Records) -> dict[str, list[str]]:
    """The records' names for their level, their stack trace and the details of a failure."""
    spelled = {plain(name): name for name in reversed(records.names) if name in records.leaves}
    return {
        role: [spelled[name] for name in names.split() if name in spelled]
        for role, names in {"level": _LEVELS, "stack": _STACKS, "details": _DETAILS}.items()
    }


def remarks_of(rows: pl.DataFrame, names: dict[str, list[str]]) -> pl.DataFrame:
    """What each record says beside its message."""

    def said(name: str) -> pl.Expr:
        return pl.when(~pl.col(VALUE + name).is_in(["", "{}", "false", "0"])).then(VALUE + name)

    remarks = {}
    if names["level"]:
        remarks["level"] = pl.coalesce(map(said, names["level"])).replace(_PINO_LEVELS)
    if names["stack"]:
        remarks["stack"] = _ends(
            pl.coalesce(map(said, names["stack"])).str.extract_all(r"(?m)^\S.*")
        )
    if details := [f"{name}=" + said(name) for name in names["details"]]:
        remarks["details"] = pl.concat_str(details, separator=" ", ignore_nulls=True)
    return rows.select(**remarks)


class MessageReader:
    """Is given the lines that are left of each block of one file."""

    def __init__(self) -> None:
        self._unfinished: list[pl.DataFrame] = []

    def read(self, lines: pl.DataFrame) -> pl.DataFrame:
        """The messages that may tell of trouble, with their `time` as text and their continuation.

        The last line with a time is among them, with no `message`, to show how far the log got.
        A message that may go on in the next block is given again with that one's.
        """
        lines = stacked([*self._unfinished, lines])
        tail = lines.tail(_LONGEST_TRACE).filter(column_or_null(lines, "stamp").is_null())
        heads = tail.select(TEXT.str.contains(TIMED_LINE) | (TEXT == "{")).to_series().arg_true()
        self._unfinished = [tail.slice(heads[-1])] if len(heads) else []
        return _messages(_with_dumps_joined(lines))


def _with_dumps_joined(lines: pl.DataFrame) -> pl.DataFrame:
    """Some loggers print each record as an indented object, with its time among the fields."""
    if not (lines["text"] == "{").any():
        return lines
    inside = TEXT.str.contains(r"^(?:\s|\},?$)") & (_LINE.diff() == 1)
    lines = lines.with_columns(dump=(~inside.fill_null(False)).cum_sum())
    timed = TEXT.str.contains(rf"(?i:time|date|ts)\w*\W+(?:{ANY_TIME})").any()
    dumps, others = split(lines, ((TEXT.first() == "{") & timed).over("dump"))
    fields = TEXT.filter(~TEXT.str.contains(_FRAME)).str.strip_chars().str.join(" ")
    joined = dumps.group_by("dump").agg(pl.exclude("text").first(), fields)
    return in_order([joined, others]).drop("dump")


def _messages(lines: pl.DataFrame) -> pl.DataFrame:
    rows = lines.with_columns(column_or_null(lines, name) for name in ("stamp", "level"))
    words = (
        pl.col(name) for name in ("text", "level", "details", "stack") if name in lines.columns
    )
    rows = rows.with_columns(
        bad=pl.any_horizontal(map(may_be_trouble, words)).fill_null(False),
        # A record with a time and a level of its own may well quote another time.
        own=TEXT.str.contains(TIMED_LINE) & (pl.col("stamp").is_null() | pl.col("level").is_null()),
    )
    # Docker gives a time to each line of a traceback, and a record to each line of its message.
    again = (_LINE.shift() == _LINE) & pl.col("stamp").eq_missing(pl.col("stamp").shift())
    stamped = pl.col("stamp").is_not_null() & ~again.fill_null(False)
    rows = rows.with_columns(timed=pl.col("own") | stamped)
    latest = rows.filter(_TIMED).tail(1)
    if rows["timed"].all():
        found = rows.filter("bad").filter(~TEXT.str.contains(_FRAME))
    else:
        found = _with_continuations(rows) if rows["bad"].any() else rows.clear()
    found = stacked([found, latest.with_columns(bad=False)])
    own_time = pl.when("own").then(without_lead(TEXT.str.extract(ANY_TIME, 0)))
    said = TEXT.str.replace(_WITH_ITS_MARKS, "").str.strip_chars(" \t-|,")
    said = pl.when("own").then(said.str.strip_prefix(": ")).otherwise(TEXT.str.strip_chars())
    said = pl.concat_str(
        said, column_or_null(found, "details"), separator=" ", ignore_nulls=True
    ).str.strip_chars()
    return found.select(
        "line",
        "seq",
        "level",
        time=pl.when(_TIMED).then(pl.coalesce("stamp", own_time)),
        message=pl.when("bad").then(said.str.head(_CHARS)),
        continuation=pl.coalesce(column_or_null(found, n) for n in ("continuation", "stack")),
    )


def _ends(lines: pl.Expr) -> pl.Expr:
    """Lines as one text. Java names the error at a trace's start, and Python at its end."""
    ends = lines.list.head(_KEPT_LINES).list.concat(
        lines.list.slice(_KEPT_LINES).list.tail(_KEPT_LINES)
    )
    return ends.list.eval(pl.element().str.head(_CHARS // 3)).list.join("\n")


def _with_continuations(rows: pl.DataFrame) -> pl.DataFrame:
    """Give each timed line the untimed ones after it, where those are few or are a traceback.

    Other untimed lines, such as a program's prints, are messages of their own.
    """
    # A healthy line before an untimed one may head a traceback. No other healthy line matters.
    rows = rows.filter(pl.col("bad") | ~_TIMED | ~_TIMED.shift(-1, fill_value=True))
    rows = rows.with_columns(frame=TEXT.str.contains(_FRAME), indented=TEXT.str.contains(_INDENTED))
    rows = rows.with_columns(timed=_TIMED & ~pl.col("frame"))
    begins = _TIMED | (_LINE.diff() > 1).fill_null(True)
    rows = rows.with_columns(run=begins.cum_sum(), head=begins & _TIMED)
    # Python prints the code of each frame under it.
    code = pl.col("indented") & pl.col("frame").shift(fill_value=False)
    rows = rows.with_columns(bad=pl.col("bad") & ~pl.col("frame") & ~code, code=code)
    rows = rows.filter(pl.col("bad").any().over("run"))
    trace = 3 * (pl.col("indented") | pl.col("frame")).sum() >= pl.len()
    near = (pl.len() <= _SHORT_RUN + 1) | (pl.int_range(pl.len()) <= 1)
    # A traceback with no head follows a line that a format took, and is about that request.
    told = pl.col("frame").any() & trace & (_LINE.first() > 1) & (pl.len() < _LONGEST_TRACE)
    joined, alone = split(rows, (pl.col("head").first() & (trace | near) | told).over("run"))
    alone = alone.filter("bad", ~pl.col("indented"))
    heads, rest = split(joined, pl.col("head"))
    rest = rest.filter(~pl.col("frame"), ~pl.col("code"), TEXT.str.contains(r"\w"))
    said = rest.group_by("run").agg(continuation=TEXT.str.strip_chars(), worse=pl.col("bad").any())
    heads = heads.join(said, "run", "left").with_columns(
        continuation=_ends(pl.col("continuation")),
        bad=pl.col("bad") | pl.col("worse").fill_null(False),
    )
    return stacked([heads.filter("bad"), alone]).sort("seq")
