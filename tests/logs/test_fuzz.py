"""Damage to one part of a file costs that part at most: the rest still reads the same."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from logs_formats import CADDY, HAR, ISO, RECORD, TRAEFIK
from logs_samples import access_line, json_lines, write

from retryledger.adapters.logs.formats.catalogue import built_in
from retryledger.adapters.logs.options import ReadOptions
from retryledger.domain.policy import Policy
from retryledger.domain.text import printable
from retryledger.projections.loops.frames import rows_of
from retryledger.projections.loops.thresholds import Thresholds
from retryledger.services.logs.log_replay import investigate

seeded = settings(derandomize=True, deadline=None, max_examples=20)

SCRAPS = [*'"\\{}[],;:\n\r\t\0 /-9', "\x1b[", "\ufeff", r"\ud800", "9" * 30, "٣", "1e999", "%"]
NOISE = st.sampled_from([scrap.encode() for scrap in SCRAPS]) | st.binary(max_size=4)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.sampled_from(SCRAPS),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=4,
)
RECORDS = [
    RECORD | dict.fromkeys(("client", "kind", "duration", "retry_after", "body", "host", "error")),
    TRAEFIK,
    CADDY,
    HAR,
    {"log": "submit failed, requeued", "url": "/a", "time": 1741957207},
    RECORD | {"logger": "retryledger", "stage": "claim", "job": "j", "claim": "c"},
]
LINES = [
    line
    for format in built_in()
    for sample in format.sample
    for line in sample.text.splitlines()
    if not line.startswith("#")  # a W3C header would rightly make the file a table
]
GOOD = "https://good.example/"
AROUND = {
    "access log": ("", access_line(path=GOOD), LINES),
    "JSON Lines": ("", json.dumps(RECORD | {"url": GOOD}), [json.dumps(RECORD)]),
    "table": ("time,url,status\n", f"{ISO},{GOOD},503", [f'{ISO},"/a,b",500']),
}


@st.composite
def damaged(draw, texts):
    data = draw(st.sampled_from(texts)).encode()
    for _ in range(draw(st.integers(1, 4))):
        at = draw(st.integers(0, len(data)))
        data = data[:at] + draw(NOISE) + data[at + draw(st.integers(0, 5)) :]
    return data


@st.composite
def one_line_damaged(draw, files):
    header, good, others = files[draw(st.sampled_from(sorted(files)))]
    twice = f"{good}\n{good}\n".encode()
    return header.encode() + twice + draw(damaged(others)) + b"\n" + twice


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


def submissions(path):
    """The rows, checked for what must hold of any file."""
    found = investigate([path], ReadOptions(), Policy.of("default"), Thresholds(failures=2))
    assert found.replay.skipped >= found.replay.unreadable >= 0
    rows = list(rows_of(found.frame))
    assert all(printable(text) == text for row in rows for text in row if isinstance(text, str))
    return rows


@seeded
@given(one_line_damaged(AROUND))
def test_the_lines_around_a_damaged_one_are_read(folder, data):
    rows = submissions(write(folder, data))
    assert [row.status for row in rows if row.url == GOOD] == [503] * 4


@seeded
@given(st.data())
def test_a_record_is_read_whatever_values_the_next_ones_hold(folder, data):
    record = data.draw(st.sampled_from(RECORDS))
    changed = record | data.draw(st.dictionaries(st.sampled_from(list(record)), VALUES, max_size=3))
    save = data.draw(st.sampled_from([lambda records: json_lines(*records), json.dumps]))
    first, *_ = submissions(write(folder, save([record, changed, changed])))
    (alone,) = submissions(write(folder, save([record])))
    assert (first.line, first.url, first.status) == (1, alone.url, alone.status)
