"""Damage to one part of a file costs that part at most: the rest still reads the same."""

import json
from random import Random

import pytest
from logs_formats import CADDY, HAR, ISO, RECORD, TRAEFIK
from logs_samples import access_line, json_lines, write

from retryledger.adapters.logs.formats.catalogue import built_in
from retryledger.adapters.logs.options import ReadOptions
from retryledger.domain.policy import Policy
from retryledger.domain.text import printable
from retryledger.projections.loops.frames import rows_of
from retryledger.projections.loops.thresholds import Thresholds
from retryledger.services.logs.log_replay import investigate

SEEDS = range(7)
SCRAPS = [*'"\\{}[],;:\n\r\t\0 /-9', "\x1b[", "\ufeff", r"\ud800", "9" * 30, "٣", "1e999", "%"]
SCALARS = [None, True, False, 0, -1, 10**30, 0.5, float("nan"), float("inf"), "", "é", *SCRAPS]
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


def damaged(random, text):
    data = text.encode()
    for _ in range(random.randint(1, 4)):
        at = random.randint(0, len(data))
        noise = random.choice([random.choice(SCRAPS).encode(), random.randbytes(3)])
        data = data[:at] + noise + data[at + random.randint(0, 5) :]
    return data


def any_value(random):
    inner = random.choice(SCALARS)
    return random.choice([inner, inner, [], {}, [inner], {random.choice(SCRAPS): inner}])


def submissions(path):
    """The rows, checked for what must hold of any file."""
    found = investigate([path], ReadOptions(), Policy.of("default"), Thresholds(failures=2))
    assert found.replay.skipped >= found.replay.unreadable >= 0
    rows = list(rows_of(found.frame))
    assert all(printable(text) == text for row in rows for text in row if isinstance(text, str))
    return rows


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", AROUND)
def test_the_lines_around_a_damaged_one_are_read(tmp_path, name, seed):
    header, good, others = AROUND[name]
    random, twice = Random(f"{name} {seed}"), f"{good}\n{good}\n".encode()
    data = header.encode() + 2 * twice + damaged(random, random.choice(others)) + b"\n" + twice
    rows = submissions(write(tmp_path, data))
    assert [row.status for row in rows if row.url == GOOD] == [503] * 6


@pytest.mark.parametrize("seed", SEEDS[:3])
@pytest.mark.parametrize("number", range(len(RECORDS)))
def test_a_record_is_read_whatever_values_the_next_ones_hold(tmp_path, number, seed):
    record, random = RECORDS[number], Random(f"{number} {seed}")
    changes = {name: any_value(random) for name in random.sample(list(record), 3)}
    changed = record | {"claim": "another"} | changes
    save = random.choice([lambda records: json_lines(*records), json.dumps])
    first, *_ = submissions(write(tmp_path, save([record, changed, changed])))
    (alone,) = submissions(write(tmp_path, save([record])))
    assert (first.line, first.url, first.status) == (1, alone.url, alone.status)
