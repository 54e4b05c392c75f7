"""Small logs, each with the shape of a real one that was once misjudged, and their answers."""

import csv
from pathlib import Path

import pytest

from retryledger import replay

ANSWERS = [
    pytest.param(table.parent / row["file"], row, id=row["file"])
    for table in sorted(Path(__file__).parent.glob("answers/*/answers.tsv"))
    for row in csv.DictReader(table.read_text().splitlines(), delimiter="\t")
]
assert ANSWERS


def within(count, answer):
    """An answer is a number, a range such as "1-2", or "-" for any."""
    least, _, most = answer.partition("-")
    return answer == "-" or int(least) <= count <= int(most or least)


@pytest.mark.parametrize(("log", "answer"), ANSWERS)
def test_a_log_gets_the_right_counts_and_verdict(log, answer):
    found = replay(log)
    counts = {
        "submissions": found.submissions,
        "failures": found.failures,
        "loops": len(found.loops),
        "storms": len(found.storms),
    }
    for name, count in counts.items():
        assert within(count, answer.get(name, "-")), (name, count)
    for loop in found.loops:
        assert within(loop.submissions, answer.get("size", "-"))
        assert answer["never"] not in [finding.pattern for finding in loop.findings]
