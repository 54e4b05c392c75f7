"""The commands, as a user types them."""

import csv
import io
import sqlite3
import subprocess
from contextlib import closing

import pytest
from aiohttp import web
from processes import COMMAND
from servers import free_port
from typer.main import get_command

from retryledger import Ledger
from retryledger.cli import application

A = "https://api.example/a"


@pytest.fixture
def cli(quick_cli):
    return quick_cli


@pytest.mark.parametrize(
    ("args", "config", "cause"),
    [
        (["enqueue", A, "ftp://api.example/"], "", "must begin with http"),
        (["enqueue"], "", "give at least one URL"),
        (["enqueue", A, "--trigger", "often"], "", "no trigger is called 'often'"),
        (["enqueue", "--from", "missing.csv"], "", "missing.csv"),
        (["enqueue", A], "[policy]\nclaim_timeout = 5", "shorter than request_timeout"),
        (["enqueue", A], "[policy", "not valid TOML"),
        (["enqueue", A], "[polcy]", "polcy: unknown setting"),
        (["enqueue", A, "--config", "missing.toml"], "", "cannot read missing.toml"),
        (
            ["enqueue", A, "--db", "mysql://me:hunter2@127.0.0.1/x"],
            "",
            "SQLite path or a postgresql",
        ),
        (["work", "--policy", "rapidload-legacy"], "", "simulation only"),
        (["work", "--once"], "[kinds.feed]\nevery = '10m'", "budget is 24"),
        (["audit"], "", "there is no ledger at"),
        (["bound", "--policy", "careful"], "", "neither a file nor a preset"),
        (["bound", "--replies", "5xx"], "", "no reply is called '5xx'"),
        (["simulate", "retryledger.toml"], "", "not a JSON scenario"),
        (["import", "retryledger.toml"], "x = 1", "not a retryledger export"),
        (["retry"], "", "name the jobs"),
        (["enqueue", A, "--ordering-key", " "], "", "an ordering key must be text"),
        (["enqueue", A, "--priority", str(2**40)], "", "a priority must be a whole number"),
    ],
)
def test_bad_input_gets_one_message_exit_2_and_no_store(cli, args, config, cause):
    cli.configure(config)
    done = cli(*args, "--json", expect=2)
    assert (done.stdout, done.stderr.count("\n")) == ("", 1)
    assert cause in done.stderr
    assert "hunter2" not in done.stderr
    assert [path.name for path in cli.folder.iterdir()] == ["retryledger.toml"]


def test_an_unreachable_database_is_named_without_its_password(cli):
    done = cli("jobs", "--db", f"postgresql://me:hunter2@127.0.0.1:{free_port()}/app", expect=2)
    assert "127.0.0.1" in done.stderr
    assert "hunter2" not in done.stderr


def test_a_bulk_import_reports_each_row_and_one_bad_row_stops_nothing(cli):
    lines = ["Our feeds", "", "Name;URL", f"a;{A}", ";", "b;not a url", f"c;{A}#top", f"d;{A}2", ""]
    rows = "\r\n".join(lines)
    (cli.folder / "feeds.csv").write_text(rows, encoding="utf-8-sig", newline="")
    first = cli.json("enqueue", "--from", "feeds.csv")
    assert (first["queued"], first["merged"], first["rejected"]) == (2, 1, 1)
    assert first["duplicates"] == [{"line": 7, "reason": "the same job as line 4"}]
    assert first["rejections"][0]["line"] == 6
    assert "0 imported, 3 duplicate, 1 rejected" in cli("enqueue", "--from", "feeds.csv").stdout


def test_every_operator_command_on_each_store(cli, shared_db, server):
    cli.db, gone, fine = shared_db, server.url("/gone"), server.url("/fine")
    server.routes["gone"] = 404
    cli("enqueue", gone, fine, "--data", '{"n": 1}')
    cli("work", "--once")
    assert server.seen[0].headers["content-type"] == "application/json"
    assert cli("result", fine).stdout == "status 200"
    assert cli.json("enqueue", fine, "--data", '{"n": 1}')["throttled"] == 1
    assert "A change is throttled until" in cli("history", fine).stdout
    assert cli.json("retry", "--all", "--state", "failed")["retried"] == 1
    assert cli.json("pause", gone)["paused"] == 1
    assert "1 paused" in cli("work", "--drain").stdout
    assert cli.json("resume", "--host", "127.0.0.1")["resumed"] == 1
    assert cli.json("cancel", "--all")["cancelled"] == 2
    assert cli.json("prune", "--keep", 0, "--dry-run")["results"] == 1
    assert cli.json("forget", fine)["payloads"] == 1
    assert cli.json("rebuild")["events"] == cli.json("export", "all.jsonl")["events"]
    cli("import", "all.jsonl", "--db", "copy.db")
    assert cli.json("jobs", "--db", "copy.db") == cli.json("jobs")
    assert cli.json("audit", "--since", "1h", "--until", "2999-01-01")["submissions"] == 2


ROWS = {
    "jobs.csv": "URL;Tag;Method;JSON;Headers;Delay;Priority;Ordering key;If new;Colour\n"
    f"""{A};ann;put;"{{""n"": 1}}";X-Shop: 7;1h;-2;order-1;TRUE;red\n""",
    "jobs.jsonl": f'{{"url": "{A}", "tag": "ann", "method": "PUT", "json": {{"n": 1}}, '
    '"headers": {"X-Shop": "7"}, "priority": -2, "ordering_key": "order-1", "if_new": true, '
    '"delay": 3600, "Colour": "red"}\n',
    "jobs.opml": f"""<opml><outline text="A" xmlUrl="{A}" tag="ann" method="PUT" json='{{"n": 1}}'
    headers="X-Shop: 7" delay="1h" priority="-2" orderingKey="order-1" if_new="yes" colour="red"/>
    </opml>""",
}


@pytest.mark.parametrize("name", ROWS)
def test_a_row_takes_every_field_and_an_unknown_one_is_reported(cli, name):
    (cli.folder / name).write_text(ROWS[name])
    done = cli("enqueue", "--from", name, "--tag", "bob", "--data", "x", "--header", "X-All: 1")
    assert "ignored 'colour'" in done.stderr.lower()
    with Ledger(cli.db) as ledger:
        [job] = ledger.jobs()
        assert (job.tag, job.priority, job.ordering_key) == ("ann", -2, "order-1")
        assert round((job.run_at - job.updated_at).total_seconds()) == 3600
        headers = {"x-shop": "7", "x-all": "1"}
        same = ledger.enqueue(A, tag="ann", method="PUT", json={"n": 1}, headers=headers)
        assert (same.job.id, same.replaced) == (job.id, False)
    assert "already exists" in cli("enqueue", "--from", name, "--header", "X-All: 1").stdout


def test_a_row_that_differs_only_in_its_time_is_no_duplicate(cli):
    (cli.folder / "jobs.csv").write_text(f"url,at\n{A},2100-01-01\n{A},2100-02-01\n")
    cli("enqueue", "--from", "jobs.csv")
    assert cli.json("jobs")["jobs"][0]["run_at"].startswith("2100-02-01")


@pytest.mark.parametrize("name", ["purge", "cancel"])
def test_a_filter_only_narrows_and_a_repeated_one_means_any(cli, name):
    for tag in "abcd":
        cli("enqueue", A, "--tag", tag)
    for flags in ([], ["--kind", "default"], ["--host", "api.example"], ["--tag=a", "--tag=b"]):
        assert "several jobs match" in cli(name, A, *flags, expect=2).stderr
    cli(name, "--tag", "", expect=2)
    assert cli.json("jobs", "--tag=a", "--tag=b", "--state=queued", "--state=failed")["total"] == 2
    cli(name, "--tag=a", "--tag=b")
    cli(name, A, "--tag=c")
    assert [job["tag"] for job in cli.json("jobs", "--state", "queued")["jobs"]] == ["d"]


def test_no_command_drops_a_value_of_a_repeated_option(cli):
    for name, command in get_command(application()).commands.items():
        for option in command.params:
            if option.param_type_name == "option" and not (option.is_flag or option.multiple):
                flag = option.opts[0]
                said = cli(name, f"{flag}=1", f"{flag}=2", expect=2).stderr
                assert f"{flag} takes one value" in said


def test_retry_says_what_stays_held(cli, server):
    server.routes["gone"] = 404
    cli.configure("[policy]\nbudget = 1")
    cli("enqueue", server.url("/gone"))
    cli("work", "--once")
    said = cli("retry", "--all").stdout
    assert "0 retried, 1 held, 0 skipped" in said
    assert "the budget of 1" in said
    assert "1 retried, 0 skipped" in cli("retry", "--all", "--force").stdout


def test_jobs_and_history_say_what_a_job_waits_for(cli):
    first = cli.json("enqueue", A, "--ordering-key", "k", "--delay", "1h")["jobs"][0]["id"]
    cli("enqueue", f"{A}2", "--ordering-key", "k", "--priority", 5)
    cli("pause", "--host", "other.example")
    listed = cli("jobs").stdout
    assert "Paused hosts: other.example" in listed
    [row] = [line for line in listed.splitlines() if f"waits for job {first}" in line]
    told = cli("history", row.split()[0]).stdout
    assert "priority 5; ordering key k" in told
    assert f"\nIt waits for job {first}" in told


def test_a_key_alone_names_a_job(cli):
    cli("enqueue", A, "--key", "order-7", "--tag", "ann")
    cli("enqueue", A, "--key", "order-8")
    assert "runs at" not in cli("enqueue", A, "--key", "order-7", "--tag", "bob").stdout
    assert cli.json("jobs", "--key", "order-7")["total"] == 1
    assert cli.json("history", "--key", "order-7")["job"]["tag"] == "ann"
    assert cli.json("forget", "--key", "order-7")["jobs"] == 1
    for name in ("history", "result", "forget"):
        assert "name the job" in cli(name, "--kind", "default", expect=2).stderr


@pytest.mark.parametrize("option", ["--html", "--scenario"])
def test_an_option_that_is_taken_for_a_flag_costs_no_log(cli, option):
    line = '10.0.0.1 - - [01/Jan/2024:00:00:{:02} +0000] "POST /a HTTP/1.1" 500 1 "-" "app"\n'
    log = "".join(map(line.format, range(60)))
    for name in ("a.log", "b.log"):
        (cli.folder / name).write_text(log)
    assert "will not overwrite a.log" in cli("replay", option, "a.log", "b.log", expect=2).stderr
    assert (cli.folder / "a.log").read_text() == log
    for _ in range(2):  # what it wrote itself may be replaced, under any name
        cli("replay", option, "latest", "a.log")


def test_a_row_does_not_go_without_a_field_that_it_misspelt(cli):
    (cli.folder / "jobs.csv").write_text(f"name,url,methd\na,{A},DELETE\nb,{A}2,\n")
    found = cli.json("enqueue", "--from", "jobs.csv")
    assert [job["url"] for job in found["jobs"]] == [f"{A}2"]
    assert "its method cannot be used: it is spelt 'methd'" in found["rejections"][0]["reason"]


def test_verify_exits_1_until_a_rebuild(cli):
    cli("enqueue", A)
    with closing(sqlite3.connect(cli.db)) as connection, connection:
        connection.execute("UPDATE rl_jobs SET state = 'failed'")
    assert "1 row of jobs" in cli("verify", expect=1).stdout
    cli("rebuild")
    assert cli.json("verify")["ok"]


def test_check_probes_once_stores_nothing_and_exits_1_if_any_is_unhealthy(cli, server):
    async def wall(request):
        return web.Response(text="<html><title>Just a moment...</title>")

    server.routes |= {"dead": 500, "wall": wall}
    cli.configure("[kinds.feed]\ncheck_blocked = true\nmethod = 'POST'\n")
    urls = [server.url(path) for path in ("/fine", "/dead", "/wall")]
    found = cli.json("check", *urls, "--kind", "feed", expect=1)
    assert [result["outcome"] for result in found["results"]] == ["ok", "http_5xx", "blocked"]
    assert [seen.method for seen in server.seen] == ["GET"] * 3
    assert not (cli.folder / "ledger.db").exists()
    cli("check", urls[0])


def test_a_bounds_witness_replays_to_exactly_that_number(cli):
    args = ["--policy", "rapidload", "--replies", "http_5xx", "--triggers", "change"]
    (cli.folder / "out.json").write_text(cli("bound", *args, "--json", "--max", 66).stdout)
    assert "Assumptions" in cli("bound", *args, "--witness", "w.json", "--max", 65, expect=1).stdout
    for file in ("out.json", "w.json"):
        (run,) = cli.json("simulate", file, "--policy", "rapidload")["results"]
        assert (run["submissions"], run["peak"]) == (66, 66)
    assert (
        cli.json("bound", "--policy", "rapidload-legacy", "--max", 9999, expect=1)[
            "max_submissions"
        ]
        is None
    )


def test_a_policy_file_reads_the_same_however_it_was_saved(cli):
    text = '[policy]\r\npreset = "RapidLoad"\r\nmax_attempts = 5\r\n'
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (cli.folder / "p.toml").write_text(text, encoding=encoding, newline="")
        found = cli.json(
            "bound", "--policy", "p.toml", "--replies", "timeout", "--triggers", "none"
        )
        assert found["max_submissions"] == 5


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_reader_that_leaves_early_does_not_change_the_exit_code(cli, flags):
    process = subprocess.Popen(
        [*COMMAND, "bound", *flags], stdout=subprocess.PIPE, stderr=subprocess.PIPE, cwd=cli.folder
    )
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_audit_as_csv(cli, server):
    cli("enqueue", server.url("/a,b"))
    cli("work", "--once")
    rows = list(csv.reader(io.StringIO(cli("audit", "--csv").stdout)))
    assert rows == [["url", "submissions", "failures"], [server.url("/a,b"), "1", "0"]]
