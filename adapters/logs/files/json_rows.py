"""Making one JSON object of each row, where a line holds a damaged one, several, or a batch."""

from collections.abc import Iterable, Iterator, Sequence

import polars as pl
from pydantic_core import from_json

from retryledger.adapters.logs.files.json_records import Record, items_at, keyed, salvage
from retryledger.adapters.logs.files.records import JsonRecords, Malformed, json_line
from retryledger.adapters.logs.formats.schema import Format
from retryledger.adapters.logs.frames import TEXT, exploded, in_order, split
from retryledger.adapters.logs.tally import Tally

_WHOLE_OBJECT = TEXT.str.starts_with("{") & TEXT.str.ends_with("}")


def whole_objects(rows: pl.DataFrame, tally: Tally) -> tuple[pl.DataFrame, pl.Series]:
    """A row for each whole object in `rows`, and the line of each damaged one."""
    rows = rows.with_columns(TEXT.str.strip_chars_end(" \t,'"))
    valid = TEXT.str.json_path_match("$.*").is_not_null()
    sound, damaged = split(rows, _WHOLE_OBJECT & valid & ~TEXT.str.contains(r"\\u[dD][89a-fA-F]"))
    texts, broken = [], []
    for line, text in damaged.select("line", "text").iter_rows():
        found = salvage(text, f"{tally.name}: line {line}")
        texts.append([json_line(each) for each in found if isinstance(each, dict)])
        broken += [line] * sum(isinstance(each, str) for each in found)
        tally.lines += max(0, (len(found) if texts[-1] else 1) - 1)
    mended = exploded(damaged, pl.Series(texts, dtype=pl.List(pl.String)))
    return in_order([sound, mended]), pl.Series("line", broken, pl.UInt32)


def unbatched(records: JsonRecords, formats: Sequence[Format], tally: Tally) -> JsonRecords:
    """A record for each item of those that are batches, such as OTLP's."""
    paths = [path for each in formats for path in each.each]
    starts = (".".join(path.split(".")[:cut]) for path in paths for cut in (1, 2))
    if not any(layout.get(name) is False for name in starts for layout in records.layouts):
        return records
    texts = []
    for text in records.rows["text"]:
        try:
            items = batched_items(from_json(text), formats)
        except ValueError:
            raise Malformed from None
        texts.append([json_line(item) for item in items] or [text])
    rows = exploded(records.rows, pl.Series(texts, dtype=pl.List(pl.String)))
    tally.lines += rows.height - records.rows.height
    return JsonRecords(rows)


def batched_items(value: object, formats: Iterable[Format]) -> list[Record]:
    """The records inside a value, if some format says where a batch keeps them."""

    def records(path: str) -> Iterator[Record]:
        for item in items_at(value, path):
            if isinstance(item, list):
                yield {str(index): part for index, part in enumerate(item)}
            elif isinstance(item, dict):
                yield keyed(item)

    return [record for each in formats for path in each.each for record in records(path)]
