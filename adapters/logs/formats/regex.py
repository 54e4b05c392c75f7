"""Formats with one request per line of text. The expressions run inside Polars, in linear time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import polars as pl

from retryledger.adapters.logs.fields import BLANKS, KEY_PREFIX, guess_fields
from retryledger.adapters.logs.line_report import Tally
from retryledger.adapters.logs.options import ReadOptions
from retryledger.adapters.logs.times import time_within
from retryledger.domain.errors import InvalidInput

_TEXT = pl.col("text")
_METHODS = "GET|HEAD|POST|PUT|PATCH|DELETE|OPTIONS"
_QUOTES_A_REQUEST = rf'(?-u:\b)(?:{_METHODS}) +["\']?(?:https?://|/)'


@dataclass(frozen=True)
class TextFormat:
    name: str
    expressions: tuple[str, ...]
    """Tried in turn. Groups are named after fields; with no `time`, the line is searched."""
    resembles: str | None = None
    """A line that matches this, but no expression, is reported as unreadable."""
    finish: Callable[[pl.DataFrame, pl.DataFrame], pl.DataFrame] | None = None
    """Adjusts the matches, given all the lines."""

    def matches(self, lines: pl.DataFrame) -> int:
        found = pl.any_horizontal(_TEXT.str.contains(each) for each in self.expressions)
        return int(lines.select(found.sum()).item())

    def read(self, lines: pl.DataFrame, tally: Tally) -> pl.DataFrame:
        """`lines` has the columns `line` and `text`."""
        tally.lines += lines.height
        parts, left = [], lines
        for expression in self.expressions:
            groups = left.select(_TEXT.str.extract_groups(expression).struct.unnest())
            groups = groups.drop(name for name in groups.columns if name.isdigit())
            hit = groups.select(pl.any_horizontal(pl.all().is_not_null())).to_series()
            found, texts = groups.with_columns(line=left["line"]), left
            if not hit.all():
                found, texts = found.filter(hit), left.filter(hit)
            if "time" not in groups.columns:
                found = found.with_columns(time=texts.select(time_within(_TEXT)).to_series())
            parts.append(found)
            left = left.filter(~hit)
            if left.is_empty():
                break
        if left.height:
            self._account_for(left, tally)
        rows = parts[0] if len(parts) == 1 else pl.concat(parts, how="diagonal").sort("line")
        return self.finish(rows, lines) if self.finish else rows

    def _account_for(self, skipped: pl.DataFrame, tally: Tally) -> None:
        if self.resembles is None:
            return
        similar = _TEXT.str.contains(self.resembles)
        why = f"it looks like a request, but does not fit the {self.name} format"
        tally.reject((line, why) for line in skipped.filter(similar)["line"])
        if self is not APP:
            note_other_requests(skipped.filter(~similar), tally)


def note_other_requests(skipped: pl.DataFrame, tally: Tally) -> None:
    if APP.matches(skipped):
        tally.note("some skipped lines quote requests in another form (see --format app)")
    elif skipped.select(_TEXT.str.contains(r'"(?:url|uri|RequestPath)" ?:').any()).item():
        tally.note("some skipped lines hold JSON with a URL (see --format json)")


def _logfmt_fields(rows: pl.DataFrame, lines: pl.DataFrame) -> pl.DataFrame:
    def value(names: str) -> pl.Expr:
        return _TEXT.str.extract(rf'(?:^|\s)(?:{names})="?([^\s",]+)')

    fields = lines.select(
        "line",
        method=value("method"),
        host=value("host"),
        status=value("status|status_code"),
        client=value("client|client_ip|remote_addr|ip|fwd"),
    )
    return rows.join(fields, "line", "left", maintain_order="left")


def _alb_fields(rows: pl.DataFrame, _: pl.DataFrame) -> pl.DataFrame:
    # 460 is the balancer's code for a client that hung up, like nginx's 499.
    return rows.with_columns(outcome=pl.when(pl.col("status") == "460").then(pl.lit("timeout")))


def _urllib3_hosts(rows: pl.DataFrame, lines: pl.DataFrame) -> pl.DataFrame:
    """A retry warning names only a path. Its host is that of the connection logged before it."""
    if "error" not in rows.columns or not rows["error"].count():
        return rows
    opened = _TEXT.str.extract_groups(r"Starting new (HTTPS?) connection \([0-9]+\): (\S+)").struct
    named = _TEXT.str.extract_groups(r"(HTTPS?)Connection(?:Pool)?\(host='([^']+)', port=([0-9]+)")
    origin = pl.coalesce(
        pl.format("{}://{}:{}", named.struct[0], named.struct[1], named.struct[2]),
        pl.coalesce(
            pl.format("{}://{}", opened[0], opened[1]), _TEXT.str.extract(_URLLIB3_REPLY)
        ).forward_fill(),
    )
    origins = lines.select("line", origin=origin)
    joined = rows.join(origins, "line", "left", maintain_order="left")
    return joined.with_columns(host=pl.coalesce("host", "origin")).drop("origin")


_REQUEST = r'"(?P<method>[A-Z][A-Z_-]*) (?P<url>(?:[^"\\]|\\.)+?)(?: HTTP/[0-9.]+)? ?"'
COMBINED = TextFormat(
    "combined",
    (
        # Nearly every line fits this one, which never has to backtrack and is several times faster.
        r'^(?P<client>[^ ]+) [^ ]+ [^ ]+ \[(?P<time>[^\]]+)\] "(?P<method>[A-Z]+) (?P<url>[^ ]+) '
        r'HTTP/[0-9.]+" (?P<status>[0-9]{3}) ',
        r"(?:^|[\s|])(?:(?P<host>[A-Za-z][A-Za-z0-9.-]*:[0-9]+) )?(?P<client>[^\s|]+)\s+-\s+"
        r'(?:[^\s\[]+\s+|"[^"]*"\s+)?\[(?P<time>[^\]]*[0-9]:[0-9][^\]]*)\]\s+'
        rf"{_REQUEST}\s+(?:(?P<status>[0-9]{{3}})|-)(?:\s|$)",
        rf"^\s*(?P<client>\S+) \S+ [^\[]+ \[(?P<time>[^\]]+)\] "
        rf"{_REQUEST} (?P<status>[0-9]{{3}})(?:\s|$)",
    ),
    rf'(?:\[[0-9]+/\w+/[0-9]+|^\S+ - \S+ \[)[^\]]*(?:$|\]\s*(?:"|$))|"(?:{_METHODS}) /',
)
ALB = TextFormat(
    "alb",
    (
        r"(?P<time>[0-9]{4}-[0-9-]+T[0-9:.]+Z) \S+ (?P<client>\S+):[0-9]+ \S+ "
        r"[0-9.-]+ (?P<duration>[0-9.-]+) [0-9.-]+ (?:(?P<status>[0-9]{3})|-) \S+ [0-9]+ [0-9]+ "
        r'"(?P<method>[A-Z]+) (?P<url>[^ ]+) ',
    ),
    r"^(?:https?|h2|grpcs|wss?) [0-9]{4}-| app/\S+/",
    _alb_fields,
)
HTTPX = TextFormat(
    "httpx",
    (r'HTTP Request: (?P<method>[A-Z]+) (?P<url>[^ ]+) \\?"HTTP/[0-9.]+ (?P<status>[0-9]{3})',),
    "HTTP Request: ",
)
_URLLIB3_REPLY = (
    r'(?P<host>https?://[^ /"]+:[0-9]+) "(?P<method>[A-Z]+) (?P<url>[^ ]+) HTTP/[0-9.?]+" '
    r"(?P<status>[0-9]{3})"
)
URLLIB3 = TextFormat(
    "urllib3",
    (
        _URLLIB3_REPLY,
        r"Retrying \(Retry\(.*?\)\) after (?P<error>connection broken by '\w*).*': "
        r"(?P<url>\S+)\s*$",
    ),
    r'https?://[^ /"]+:[0-9]+ "[A-Z]+ |after connection broken by',
    _urllib3_hosts,
)
PYTHON = TextFormat(
    "python",
    HTTPX.expressions + URLLIB3.expressions,
    f"{HTTPX.resembles}|{URLLIB3.resembles}",
    _urllib3_hosts,
)
_LOGFMT_URL = r'(?:url|uri|path)="?(?P<url>(?:https?://|/)[^\s"]*)'
LOGFMT = TextFormat(
    "logfmt",
    (
        rf"(?:^|\s)(?:method|status|status_code)=.*\s{_LOGFMT_URL}",
        rf"(?:^|\s){_LOGFMT_URL}.*\s(?:method|status|status_code)=",
    ),
    r'(?:^|\s)method="?[A-Z]{3}',
    _logfmt_fields,
)
_NO_UNIT = r"(?i:[^mbk\s]|m[^sb]|b[^y\s])"  # 250 ms and 512 bytes are not statuses
APP = TextFormat(
    "app",
    (
        r"(?:(?P<client>[0-9]{1,3}(?:\.[0-9]{1,3}){3})(?::[0-9]+)? - (?:- \[[^\]]*\] )?)?"
        r'\\?"(?P<method>[A-Z]+) (?P<url>[^ ]+) HTTP/[0-9.]+\\?"'
        r"(?:[ ,:-]+(?P<status>[0-9]{3})(?: |$))",
        *HTTPX.expressions,
        rf"""(?-u:\b)(?P<method>{_METHODS}) +["']?(?P<url>(?:https?://|/)[^\s"']*?)[:,]?["']?"""
        r"""(?: HTTP/[0-9.]+["']?)?(?:\s.{0,60}?(?i:status(?:[ _]?code)?|code|returned|response|"""
        r"""responded|got|with|failed|HTTP(?:/[0-9.]+)?|[-=]>|→|\)))?[\s:=(\["-]+"""
        rf"""(?P<status>[1-5][0-9]{{2}})(?:[,;:)\]"]|\.?$|\s+(?:$|{_NO_UNIT}))""",
        rf"""(?-u:\b)(?P<method>{_METHODS}) +["']?(?P<url>(?:https?://|/)[^\s"']*?)[:,]?["']?\s"""
        r".*?(?P<error>(?i:timed out|time-?out(?:error)?(?:[\s:(]|$)"
        r"|connection (?:refused|reset)))",
        r'"(?P<method>[A-Z]+) (?P<url>[^ ]+) HTTP/[0-9.]+"',
    ),
    _QUOTES_A_REQUEST,
)
TEXT_FORMATS: Mapping[str, TextFormat] = {
    "common": COMBINED,
    **{each.name: each for each in (COMBINED, ALB, HTTPX, URLLIB3, PYTHON, LOGFMT, APP)},
}


def users_format(pattern: str, options: ReadOptions) -> TextFormat:
    """The format that `--pattern` describes."""
    try:
        groups = pl.Series([""]).str.extract_groups(pattern).struct.fields
    except pl.exceptions.PolarsError as error:
        cause = next((line for line in str(error).splitlines() if line.startswith("error")), error)
        raise InvalidInput(
            f"--pattern is not a regular expression that can be used: {cause}"
        ) from None
    fields = guess_fields(groups, {})
    if not fields.keys() & {"url", "id", "request"} or "line" in groups:
        raise InvalidInput(
            "--pattern needs a group named url or id, such as (?P<url>\\S+), and none named line"
        )
    fields |= {KEY_PREFIX + name: name for name in options.key if name in groups}

    def rename(rows: pl.DataFrame, _: pl.DataFrame) -> pl.DataFrame:
        values = {field: pl.col(group).str.strip_chars() for field, group in fields.items()}
        filled = {field: pl.when(~v.is_in(sorted(BLANKS))).then(v) for field, v in values.items()}
        return rows.select("line", **{"time": pl.col("time"), **filled})

    return TextFormat("pattern", (pattern,), finish=rename)
