"""Whatever a file holds, the readers give rows that add up or one clear refusal."""

import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from logs_formats import CADDY, HAR, RECORD, SAMPLES, TRAEFIK
from logs_samples import json_lines, write

from retryledger.adapters.files.job_list import read_jobs
from retryledger.adapters.logs.options import ReadOptions
from retryledger.domain.errors import InvalidInput
from retryledger.domain.policy import Policy
from retryledger.domain.text import printable
from retryledger.projections.loops.frames import rows_of
from retryledger.projections.loops.thresholds import Thresholds
from retryledger.services.log_replay import investigate

seeded = settings(derandomize=True, deadline=None, max_examples=200)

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
JOB_LISTS = [
    'url,kind,body\nhttps://a.example/,feed,"x"\n',
    '{"url": "https://a.example/", "body": "x"}\n' * 2,
    '<?xml version="1.0"?><opml><outline xmlUrl="https://a.example/"/></opml>',
    "https://a.example/\n",
]


@st.composite
def damaged(draw, texts):
    data = draw(st.sampled_from(texts)).encode()
    for _ in range(draw(st.integers(1, 4))):
        at = draw(st.integers(0, len(data)))
        data = data[:at] + draw(NOISE) + data[at + draw(st.integers(0, 5)) :]
    return data


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


def check(path):
    with suppress(InvalidInput):
        found = investigate([path], ReadOptions(), Policy.of("default"), Thresholds(failures=2))
        assert found.replay.skipped >= found.replay.unreadable >= 0
        for row in rows_of(found.frame):
            assert all(printable(text) == text for text in row if isinstance(text, str))


@seeded
@given(
    damaged([(text.rstrip() + "\n") * copies for text, _ in SAMPLES.values() for copies in (1, 3)])
)
def test_a_damaged_log_is_read_or_refused(folder, data):
    check(write(folder, data))


@seeded
@given(st.data())
def test_any_value_in_any_field_is_read_or_refused(folder, data):
    record = data.draw(st.sampled_from(RECORDS))
    changed = record | data.draw(st.dictionaries(st.sampled_from(list(record)), VALUES, max_size=3))
    records = [record, changed, changed]
    check(write(folder, data.draw(st.sampled_from([json_lines(*records), json.dumps(records)]))))


@seeded
@given(damaged(JOB_LISTS) | st.binary())
def test_a_damaged_job_list_is_read_or_refused(folder, data):
    with suppress(InvalidInput):
        lines = [row.line for row in read_jobs(write(folder, data))]
        assert lines == sorted(lines)
