"""Which rows are the same job, under names that are safe to show and to store.

Each name is tidied once however often it is logged, after every file has been read.
"""

import re
from collections.abc import Callable
from functools import partial
from urllib.parse import quote

import polars as pl

from retryledger.adapters.logs.fields import KEY_PREFIX
from retryledger.adapters.logs.options import OWN_KEYS, ReadOptions
from retryledger.domain.errors import InvalidInput
from retryledger.domain.masking import MASK, MAY_HOLD_SECRET, mask, mask_text
from retryledger.domain.text import printable, storable
from retryledger.domain.urls import normalise
from retryledger.projections.loops.frames import SCHEMA
from retryledger.projections.submission import DEFAULT_KIND

# Text that tidying would not change, which is most of it, never leaves Polars.
_PLAIN_URL = (
    r"^(?:/[A-Za-z0-9._~-]+)+(?:\?[a-z_]+=[A-Za-z0-9._~-]+(?:&[a-z_]+=[A-Za-z0-9._~-]+)*)?$"
)
_PLAIN_ID = r"^[0-9A-Fa-f.:-]*$"
_LIKE_SECRETS = ("482913", "Ab3dEf7hIj0kLm2")
_TASK_NAME = r"^[A-Za-z_][A-Za-z0-9_.:\\<>#@ -]*$"
_PLAIN_CLIENT = r"^[0-9.]*$"
_ADDRESS = re.compile(r"\[([0-9A-Fa-f:.]+)\](?::[0-9]+)?|([0-9]{1,3}(?:\.[0-9]{1,3}){3}):[0-9]+")


Plain = Callable[[pl.Series], pl.Series]


class Masks:
    """Hides the secrets in URLs, and keeps apart those that differ only in a secret.

    They are numbered, which tells nothing of the secret. With a `key`, they get a keyed digest
    instead, which stays the same from one part of a log to the next.
    """

    def __init__(self, key: bytes | None) -> None:
        self._key = key
        self._alike: dict[str, dict[str, int]] = {}
        self.unmasked: dict[str, str] = {}

    def __call__(self, url: str) -> str:
        masked = mask(url, self._key)
        if masked == url:
            return printable(url)
        if self._key is None:
            numbers = self._alike.setdefault(masked, {})
            if (number := numbers.setdefault(url, len(numbers) + 1)) > 1:
                masked = masked.replace(MASK, f"{MASK}{number}")
        self.unmasked[printable(masked)] = url
        return printable(masked)


def identify(
    rows: pl.DataFrame, options: ReadOptions, key: bytes | None = None
) -> tuple[pl.DataFrame, dict[str, str]]:
    """The finished frame, and the full URL behind each one that was masked."""
    masks = Masks(key)
    rows = rows.with_columns(pl.col("at").fill_null(0))

    def safe_url(logged: str) -> str:
        if re.match(_TASK_NAME, logged):
            return _safe(logged)
        url = normalise(
            logged,
            drop_query=options.ignore_query,
            drop_params=options.ignore_params,
            fold_slash=options.fold_slash,
        )
        return masks(url)

    tidiers: dict[str, tuple[Plain, Callable[[str], str]]] = {
        "url": (partial(plain_urls, options=options), safe_url),
        "method": (_fitting("^[A-Z]*$"), _safe_method),
        "client": (_fitting(_PLAIN_CLIENT), _safe_client),
        **dict.fromkeys(("id", "job", "kind", "user", "work"), (_fitting(_PLAIN_ID), _safe)),
        **dict.fromkeys(("agent", "referer", "cause"), (_fitting("^$"), _safe_remark)),
    }
    rows = rows.with_columns(
        _tidied(rows[name], *tidier) for name, tidier in tidiers.items() if name in rows.columns
    )
    rows = _filled(rows, "kind", pl.lit(DEFAULT_KIND, pl.Categorical))
    if options.method:
        rows = _filled(rows, "method", pl.lit(_safe_method(options.method), pl.Categorical))
    if options.key:
        rows = rows.with_columns(job=_key(rows, options, masks))
    # A key, or an id that stands in for the URL, says which rows are the same piece of work.
    if "job" in rows.columns:
        rows = _filled(rows, "work", pl.col("job"))
    if "id" in rows.columns:
        rows = _filled(rows, "work", pl.when(pl.col("url").is_null()).then("id"))
        rows = _filled(rows, "url", pl.col("id"))
    rows = _filled(rows, "job", pl.col("url"))
    absent = (pl.lit(None, SCHEMA[name]).alias(name) for name in SCHEMA if name not in rows.columns)
    return rows.with_columns(absent).select(SCHEMA.names()), masks.unmasked


def _filled(rows: pl.DataFrame, name: str, default: pl.Expr) -> pl.DataFrame:
    filled = pl.col(name).fill_null(default) if name in rows.columns else default
    return rows.with_columns(filled.alias(name))


def _key(rows: pl.DataFrame, options: ReadOptions, masks: Masks) -> pl.Expr:
    parts = []
    for name in options.key:
        column = name if name in OWN_KEYS else KEY_PREFIX + name
        if name == "id" and name not in rows.columns:
            column = "work"  # a queue's task id
        if column not in rows.columns or not rows[column].count():
            raise InvalidInput(f"--key {name}: no submission in the log has this field")
        values = rows[column]
        if name not in OWN_KEYS:
            values = _tidied(values, _fitting("^$"), partial(_safe_field, masks, name))
        parts.append(pl.lit(values).cast(pl.String))
    key = pl.concat_str(parts, separator=" ", ignore_nulls=True)
    # Rows with no part of the key fall back on their URL instead of merging into one job.
    return pl.when(key != "").then(key).cast(pl.Categorical)


def plain_urls(urls: pl.Series, options: ReadOptions) -> pl.Series:
    """Which are normal and hold no secret. Of short values, only the name can make one secret."""
    plain = urls.str.contains(_PLAIN_URL)
    plain &= ~urls.str.replace_all("=", "&", literal=True).str.contains(MAY_HOLD_SECRET)
    names = urls.filter(plain).str.extract_all("[?&][a-z_]+=").explode().drop_nulls().unique()
    doubtful = [
        name
        for name in names
        if options.ignore_query
        or name[1:-1] in options.ignore_params
        or any(MASK in mask(f"/?{name[1:]}{value}") for value in _LIKE_SECRETS)
    ]
    return plain & ~urls.str.contains_any(doubtful) if doubtful else plain


def _fitting(pattern: str) -> Plain:
    return lambda values: values.str.contains(pattern)


def _tidied(values: pl.Series, plain: Plain, tidy: Callable[[str], str]) -> pl.Series:
    distinct = values.drop_nulls().unique(maintain_order=True)
    doubtful = distinct.filter(~plain(distinct.cast(pl.String)))
    tidy_ones = pl.Series(
        [tidy(value.strip()) for value in doubtful.to_list()], dtype=pl.Categorical
    )
    changed = doubtful != tidy_ones
    if not changed.any():
        return values
    return values.replace(doubtful.filter(changed), tidy_ones.filter(changed))


def _safe(text: str) -> str:
    return printable(mask_text(text))


def _safe_remark(text: str) -> str:
    return storable(text, 200)


def _safe_method(method: str) -> str:
    return _safe(method).upper()


def _safe_field(masks: Masks, name: str, value: str) -> str:
    # Spelled as a query parameter, a field such as `api_key` is masked by the usual rule.
    return masks(f"?{quote(name)}={quote(value, safe='')}")[1:]


def _safe_client(client: str) -> str:
    """Without the port, which changes with every connection."""
    found = _ADDRESS.fullmatch(client)
    return (found[1] or found[2]) if found else _safe(client)
