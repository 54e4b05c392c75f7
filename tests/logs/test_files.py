import bz2
import gzip
import lzma
import os
from urllib.parse import quote

import pytest
from logs_samples import access_line, access_log, json_lines, read, rows, write

from retryledger.adapters import text as decoding
from retryledger.adapters.logs import limits
from retryledger.adapters.logs.options import ReadOptions
from retryledger.adapters.logs.reader import read_logs
from retryledger.domain.errors import InvalidInput
from retryledger.services.logs import log_replay

ISO = "2025-03-14T13:00:07Z"
CLEAN = {
    "access": access_log(3, path="/café"),
    "json": json_lines(*[{"time": ISO, "url": "/a", "status": 500}] * 3),
    "csv": "time,url,status\n" + f"{ISO},/café,500\n" * 3,
}
SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no final newline": str.rstrip,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "colour": lambda text: "".join(f"\x1b[1;32m{line}\x1b[0m\n" for line in text.splitlines()),
    "NUL bytes": lambda text: "\0" * 999 + text + "\0" * 999,
    "gzip": lambda text: gzip.compress(text[:50].encode()) + gzip.compress(text[50:].encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode("utf-16")),
}


@pytest.mark.parametrize("clean", CLEAN.values(), ids=CLEAN)
@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, clean, save):
    expected = rows(tmp_path, clean)
    assert len(expected) == 3
    assert rows(tmp_path, save(clean)) == expected


def test_a_guessed_encoding_is_named_and_can_be_corrected(tmp_path):
    data = access_log(3, path="/поиск").encode("cp1251")
    assert "(see --encoding)" in read(tmp_path, data).notes[0]
    assert "read as cp1252" in read(tmp_path, CLEAN["access"].encode("cp1252")).notes[0]
    told = read(tmp_path, data, encoding="cp1251")
    assert (told.frame["url"][0], told.notes) == (quote("/поиск"), [])


def test_text_that_is_valid_utf_8_is_read_as_that_wherever_a_read_ends(tmp_path, monkeypatch):
    said = "ERROR Connexion refusée après 4µs ✗"
    text = f"{ISO} {said}\n" * 200
    for size in range(4096, 4096 + len(said) + len(ISO) + 8, 3):
        monkeypatch.setattr(decoding, "CHUNK_BYTES", size)
        assert set(read(tmp_path, text).messages["message"]) == {said}


@pytest.mark.parametrize("name", ["klingon", "base64", ""])
def test_an_unknown_encoding_is_refused(tmp_path, name):
    with pytest.raises(InvalidInput, match="--encoding"):
        read(tmp_path, access_log(1), encoding=name)


@pytest.mark.parametrize("delimiter", [",", ";", "\t", "|", ", "])
def test_a_table_may_have_a_title_blank_rows_and_any_usual_delimiter(tmp_path, delimiter):
    table = f'Export of calls, March\n\nTIME,Url,status\n,,\n{ISO},"/a",500\nTIME,Url,status\n'
    log = read(tmp_path, table.replace(",", delimiter))
    assert log.frame.select("line", "url", "status").rows() == [(5, "/a", 500)]
    assert (log.lines, log.warnings) == (6, [])


def test_a_log_that_prints_a_table_is_still_a_log(tmp_path):
    text = access_log(4) + "time,url,status\n" + access_log(2)
    assert [row.line for row in rows(tmp_path, text)] == [1, 2, 3, 4, 6, 7]


@pytest.mark.parametrize("size", [98, 256, 1000])
def test_where_blocks_fall_makes_no_difference(tmp_path, monkeypatch, size):
    text = "x^ starting up\n" * 40 + access_log(30, path="/café")
    expected = rows(tmp_path, text)
    monkeypatch.setattr(decoding, "CHUNK_BYTES", size)
    assert [row.line for row in expected] == list(range(41, 71))
    assert rows(tmp_path, text) == rows(tmp_path, text.encode("utf-16")) == expected


def test_rotated_files_and_shuffled_lines_give_the_same_loop(tmp_path):
    lines = access_log(12).splitlines(keepends=True)
    paths = [
        write(tmp_path, "".join(lines[::-2]), "access.log"),
        write(tmp_path, gzip.compress("".join(lines[::2]).encode()), "access.log.1.gz"),
        write(tmp_path, "", "access.log.2"),
    ]
    found = log_replay.replay([*paths, paths[0]])
    assert [loop.consecutive_failures for loop in found.loops] == [12]
    assert ["empty" in found.warnings[0], "twice" in found.warnings[1]] == [True, True]


@pytest.mark.parametrize(
    ("good", "bad", "why"),
    [
        (access_line(), access_line()[:60], "does not fit"),
        (access_line(), access_line().replace("14/Mar", "31/Feb"), "not a time"),
        (access_line(), access_line().replace("POST /jobs HTTP/1.1", r"\x16\x03"), "does not fit"),
        (CLEAN["json"].split("\n")[0], '{"time": "2025', "not valid JSON"),
        (CLEAN["json"].split("\n")[0], '{"url": "/a", "status": 500}', "no time"),
        pytest.param(access_line(), access_line(path="/a" * 20_000), "32 KiB", id="long URL"),
        (CLEAN["json"].split("\n")[0], CLEAN["json"].split("\n")[0][9:], "not valid JSON"),
        ("id,time,url,status", f"9,{ISO},,500", "no URL"),
        ("id,time,url,status", f"9,{ISO},/a,maybe", "not a status"),
        ("id,time,url,status", f"9,{ISO},/a,b,500", "5 cells"),
        ("id,time,url,status", f'9,{ISO},"/a,500', "quote"),
    ],
)
def test_a_line_that_cannot_be_read_is_reported_by_number_and_stops_nothing(
    tmp_path, good, bad, why
):
    last = f"9,{ISO},/a,500" if good.startswith("id,") else good
    log = read(tmp_path, f"{good}\n{bad}\n{last}\n")
    assert (log.lines, log.unreadable, log.frame["line"][-1]) == (3, 1, 3)
    (warning,) = log.warnings
    assert "line 2" in warning
    assert why in warning


def test_a_table_with_a_stray_quote_in_every_row_is_still_accounted_for(tmp_path):
    log = read(tmp_path, CLEAN["csv"] + f'{ISO},/a","b,500\n' * 5000)
    assert log.lines == 5004
    assert log.frame.height + log.unreadable == 5003


def test_a_flood_of_bad_lines_is_counted_in_a_few_warnings_without_their_secrets(tmp_path):
    log = read(tmp_path, access_log(1) + (access_line(path="/a?token=hunter2")[:75] + "\n") * 500)
    assert (log.unreadable, len(log.warnings)) == (500, 6)
    assert "495 more lines" in log.warnings[-1]
    assert "hunter2" not in str(log.warnings)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        (" \n" + "\0" * 99, "empty"),
        ("Dear diary\n", "not recognised"),
        (bytes(range(256)), "not recognised"),
        (b"PK\x03\x04....", "zip"),
        (gzip.compress(access_log(99).encode())[:-20], "cut short"),
        (json_lines({"colour": "red"}, {"colour": "blue"}), "--column.*colour"),
        ('[{"time": 1, "url": "/a"}, {"ti', "cut short"),
        ("time,url\n", "no line"),
    ],
    ids=lambda value: value if isinstance(value, str) else "bytes",
)
def test_a_file_with_nothing_to_read_is_refused_with_the_cause(tmp_path, content, cause):
    with pytest.raises(InvalidInput, match=cause) as refusal:
        read(tmp_path, content)
    assert "test.log" in str(refusal.value)


@pytest.mark.parametrize("name", ["missing.log", "."])
def test_a_path_that_is_not_a_file_is_refused(tmp_path, name):
    with pytest.raises(InvalidInput, match="cannot read"):
        read_logs([tmp_path / name], ReadOptions())


def test_a_line_past_the_limit_is_refused(tmp_path):
    with pytest.raises(InvalidInput, match="longer than the limit"):
        read(tmp_path, access_log(1) + "a" * (limits.LINE_BYTES + 1) + "\n")


def test_json_that_nests_without_end_is_refused_as_a_document_and_reported_as_a_line(tmp_path):
    deep = '{"a":' * 100_000
    with pytest.raises(InvalidInput, match="nests too deeply"):
        read(tmp_path, deep)
    log = read(tmp_path, CLEAN["json"] + deep)
    assert (log.frame.height, log.unreadable) == (3, 1)


def test_a_decompression_bomb_is_refused(tmp_path):
    with pytest.raises(InvalidInput, match="decompresses past the limit"):
        read(tmp_path, gzip.compress(bytes(2 * decoding.EXPANSION_GRACE)))


def test_a_document_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "DOCUMENT_BYTES", 100)
    with pytest.raises(InvalidInput, match="JSON Lines"):
        read(tmp_path, "[" + "{}," * 99 + "{}]")


def test_a_flood_of_nul_bytes_is_refused_before_it_is_all_read(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "PADDING_BYTES", 32 << 20)
    path, sizes = write(tmp_path, ""), []
    os.truncate(path, 3 << 30)
    with pytest.raises(InvalidInput, match="NUL bytes"):
        read_logs([path], ReadOptions(), sizes.append)
    assert sum(sizes) < 64 << 20


def test_a_log_that_was_truncated_under_its_writer_is_read_after_the_gap(tmp_path):
    assert len(rows(tmp_path, bytes(20 << 20) + access_log(3, path="/café").encode())) == 3


@pytest.mark.parametrize("size", [64, 1 << 20])
def test_a_cell_may_span_lines_and_the_rows_after_it_keep_their_numbers(
    tmp_path, monkeypatch, size
):
    monkeypatch.setattr(decoding, "CHUNK_BYTES", size)
    cell = '"said ""no"",\n' + "and went on\n" * 9 + '"'
    found = rows(tmp_path, f"time,url,error\n{ISO},/a,{cell}\n{ISO},/b,\n")
    assert [(row.line, row.url, row.cause) for row in found] == [
        (2, "/a", 'said "no",'),
        (13, "/b", None),
    ]


def test_a_quote_that_is_never_closed_costs_one_row_and_not_the_cell_after_it(tmp_path):
    table = f'time,url,error\n{ISO},/a,"cut\n{ISO},/b,\n{ISO},/c,"two\nlines"\n{ISO},/d,\n'
    log = read(tmp_path, table)
    assert log.frame.select("line", "url").rows() == [(3, "/b"), (4, "/c"), (6, "/d")]
    assert "line 2 was skipped: a quote" in log.warnings[0]


def test_objects_that_ran_together_are_reported_and_not_mended(tmp_path):
    one = CLEAN["json"].split("\n")[0]
    log = read(tmp_path, f"{one}\n{one}{one}\n")
    assert (log.frame.height, log.unreadable) == (1, 1)
