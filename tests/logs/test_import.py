"""`replay --db`: what is stored, and how a wrong import is corrected."""

from logs_samples import access_line, access_log, write


def imported(cli, log, *arguments):
    found = cli.json("replay", log, "--db", cli.db, *arguments)["imported"]
    return found["replaced"], found["added"]


def stored(cli):
    found = cli.json("audit")
    cli("verify")
    return found["submissions"], found["urls"]


def test_a_wrong_import_is_replaced_and_other_files_are_left(any_cli):
    lines = "".join(f"2025-03-14 10:00:0{n},/a?n={n},503\n" for n in range(5))
    log = write(any_cli.folder, "time,url,status\n" + lines, "a.csv")
    imported(any_cli, write(any_cli.folder, access_log(3), "other.log"))
    imported(any_cli, log)
    assert stored(any_cli) == (8, 6)
    right = ("--replace", "--ignore-query", "--timezone", "Asia/Tokyo")
    assert imported(any_cli, "./a.csv", *right) == (5, 5)
    assert stored(any_cli) == (8, 2)
    assert imported(any_cli, log, *right) == (5, 5)
    any_cli("rebuild")
    assert stored(any_cli) == (8, 2)


def test_replacing_spares_an_earlier_log_of_the_same_name_and_other_servers(cli):
    imported(cli, write(cli.folder, access_log(4)))
    today = write(cli.folder, access_line(86_400) + "\n")
    imported(cli, today)
    imported(cli, today, "--source", "web-2")
    with today.open("a") as file:
        file.write(access_line(86_500) + "\n")
    assert imported(cli, today, "--replace") == (1, 2)
    assert stored(cli) == (7, 1)


def test_a_file_that_was_edited_replaces_its_own_period(cli):
    imported(cli, write(cli.folder, access_log(4, path="/wrong")))
    assert imported(cli, write(cli.folder, access_log(4, path="/right")), "--replace") == (4, 4)
    assert stored(cli) == (4, 1)
    cli("history", "/wrong", expect=2)


def test_times_with_no_date_are_analysed_but_need_one_to_be_stored(cli):
    lines = (f"10:00:{n:02},/a,503\n" for n in range(0, 50, 5))
    log = write(cli.folder, "time,url,status\n" + "".join(lines), "a.csv")
    text = cli("replay", log).stdout
    assert "10:00:00 to 10:00:45 (45 s)" in text
    assert "1970" not in text
    assert "--date" in cli("replay", log, "--db", cli.db, expect=2).stderr
    assert imported(cli, log, "--date", "2025-03-14") == (0, 10)
    assert cli.json("audit", "--since", "2025-03-14")["submissions"] == 10
