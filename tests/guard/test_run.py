"""`retryledger run` and `guard_all`, in real processes."""

import os
import signal
import subprocess
import sys
import sysconfig

import pytest
from processes import COMMAND, finish, until

from retryledger import Ledger

EVERY_CLIENT = """
import asyncio, sys, urllib.request
import aiohttp, httpx, httpx2, requests, urllib3
{setup}
url = sys.argv[1]

async def calls():
    async with own(aiohttp.ClientSession()) as session:
        (await session.get(url)).release()
    for library in (httpx, httpx2):
        async with own(library.AsyncClient(verify=False)) as client:
            await client.get(url)

asyncio.run(calls())
for client in (httpx.Client(verify=False), httpx2.Client(verify=False), requests.Session()):
    own(client).get(url)
urllib3.request("GET", url)
urllib.request.urlopen(url)
httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(200))).get(url)
"""

CHILDREN = """
import multiprocessing, os, subprocess, sys, urllib.request
from concurrent.futures import ProcessPoolExecutor
url = sys.argv[1]

def get(_=None):
    urllib.request.urlopen(url)

if __name__ == "__main__":
    get()
    os.chdir("/")
    if (child := os.fork()) == 0:
        get()
        os._exit(0)
    os.waitpid(child, 0)
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        list(pool.map(get, range(10)))
    code = "import sys, urllib.request as u; u.urlopen(sys.argv[1])"
    subprocess.run(["sh", "-c", '"$@"', "sh", sys.executable, "-c", code, url], check=True)
"""

HELD = """
import json, sys, time, urllib.error, urllib.request
import urllib3
sys.path.insert(0, sys.argv[2])
import stage

bucket = stage.s3(type("Api", (), {"url": sys.argv[1]}))
pool = urllib3.PoolManager(retries=False, maxsize=1, block=True)
for _ in range(3):
    response = pool.request("GET", sys.argv[1] + "/a/urllib3")
    print(response.status, response.data, "X-Retryledger-Refused" in response.headers)
    try:
        urllib.request.urlopen(sys.argv[1] + "/a/urllib")
    except urllib.error.HTTPError as error:
        print(error.code, error.read(), "X-Retryledger-Refused" in error.headers)
    try:
        bucket.get_object(Bucket="a", Key="boto3")
    except bucket.exceptions.ClientError as error:
        print(error.response["Error"]["Code"])
"""


def script(cli, text):
    (cli.folder / "app.py").write_text(text)
    return sys.executable, cli.folder / "app.py"


def audit(cli, **options):
    with Ledger(cli.db) as ledger:
        return ledger.audit(**options)


def test_each_client_is_counted_once_though_the_program_guards_some_itself(cli, server):
    setup = "import retryledger; own = retryledger.Ledger().guard"
    cli("run", "--", *script(cli, EVERY_CLIENT.format(setup=setup)), server.url())
    assert audit(cli).submissions == len(server.seen) == 8


@pytest.mark.slow
def test_one_call_does_the_same_for_libraries_that_are_already_imported(cli, server):
    setup = "import retryledger; retryledger.guard_all(); own = lambda client: client"
    finish(cli.spawn([*script(cli, EVERY_CLIENT.format(setup=setup)), server.url()]))
    found = audit(cli, by="site")
    assert found.submissions == len(server.seen) == 8
    assert sorted(group.site for group in found.top) == [f"app.py:{n}" for n in (12, 16, 17, 18, 9)]


@pytest.mark.slow
def test_every_child_is_guarded_however_it_starts_and_ends(cli, server):
    del cli.env["RETRYLEDGER_DB"]
    cli("run", "--db", "ledger.db", *script(cli, CHILDREN), server.url())
    assert not (cli.folder / "ledger.db-wal").exists()
    assert audit(cli).submissions == len(server.seen) == 13


@pytest.mark.slow
def test_urllib_urllib3_and_boto3_are_held_with_the_servers_own_words(cli, server):
    from aiohttp import web

    body = b"<Error><Code>SlowDown</Code></Error>"

    async def slow_down(request):
        return web.Response(status=429, body=body, headers={"Retry-After": "600"})

    server.routes["a"], programs = slow_down, os.path.join(os.path.dirname(__file__), "programs")
    lines = cli("run", *script(cli, HELD), server.url(""), programs).stdout.splitlines()
    rounds = ([f"429 {body} {held}"] * 2 + ["SlowDown"] for held in (False, True, True))
    assert (lines, len(server.seen)) == ([line for each in rounds for line in each], 3)


@pytest.mark.slow
@pytest.mark.parametrize("then", ["asyncio.run(asyncio.sleep(0))", "os.fork() or os._exit(0)"])
def test_the_guard_is_loaded_for_tasks_and_forks_but_not_for_an_import(cli, then):
    show = "print('retryledger.guarding.guards' in sys.modules, flush=True)"
    code = f"import asyncio, os, sys, httpx; {show}; {then}; {show}"
    assert cli("run", sys.executable, "-c", code).stdout == "False\nTrue\n"


@pytest.mark.slow
def test_gevent_may_patch_a_process_whose_guard_is_loaded(cli, server):
    code = (
        "import retryledger, sys; retryledger.guard_all()\n"
        "import gevent.monkey; gevent.monkey.patch_all()\n"
        "import urllib.request as u\n"
        "gevent.joinall([gevent.spawn(u.urlopen, sys.argv[1]) for _ in range(5)])"
    )
    finish(cli.spawn([sys.executable, "-c", code, server.url()]))
    assert audit(cli).submissions == len(server.seen) == 5


def test_our_own_worker_is_not_counted_twice(cli, server):
    code = (
        f"import retryledger as r; l = r.Ledger(); l.enqueue({server.url()!r}); l.work(once=True)"
    )
    cli("run", sys.executable, "-c", code)
    assert audit(cli).submissions == len(server.seen) == 1


def test_a_program_runs_while_the_store_is_down(cli, server, shut_port):
    db = f"postgresql://me:s3cret@127.0.0.1:{shut_port}/none"
    code = "import sys, urllib.request as u; print(u.urlopen(sys.argv[1]).status)"
    done = cli("run", "--db", db, sys.executable, "-c", code, server.url())
    assert (done.stdout, "s3cret" in done.stderr) == ("200\n", False)
    assert "go on in memory" in done.stderr


def test_the_programs_own_sitecustomize_and_path_are_kept(cli):
    (cli.folder / "own").mkdir()
    (cli.folder / "own/sitecustomize.py").write_text("print('own'); mark = 1")
    cli.env["PYTHONPATH"] = os.pathsep.join(["own", cli.env.get("PYTHONPATH", "")])
    code = (
        "import sitecustomize, sys; print(sitecustomize.mark, 'pydantic' in sys.modules, sys.path)"
    )
    command = [sys.executable, "-c", code]
    plain = subprocess.run(command, cwd=cli.folder, env=cli.env, capture_output=True, text=True)
    assert plain.stdout.startswith("own\n1 False")
    assert cli("run", *command).stdout.removeprefix("own\n") in (plain.stdout, plain.stdout[4:])


@pytest.mark.slow
def test_a_python_that_lacks_the_package_runs_as_it_would_and_says_so(cli):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", cli.folder / "bare"], check=True)
    python = sysconfig.get_path("scripts", "venv", {"base": cli.folder / "bare"}) + "/python"
    done = cli("run", "env", "-C", "bare", python, "-c", "print('fine'); exit(7)", expect=7)
    assert (done.stdout, "lacks the package" in done.stderr) == ("fine\n", True)


def test_a_signal_reaches_the_command_and_ends_it_as_usual(cli, server):
    code = "import sys, urllib.request as u; u.urlopen(sys.argv[1]); print(flush=True); input()"
    command = [*COMMAND, "run", sys.executable, "-c", code, server.url()]
    process = cli.spawn(command, stdin=subprocess.PIPE)
    until(lambda: process.log.read_text())
    process.send_signal(signal.SIGTERM)
    assert process.wait(30) == -signal.SIGTERM


def test_mistakes_are_reported_before_anything_runs(cli):
    assert "cannot run no-such-program" in cli("run", "no-such-program", expect=127).stderr
    assert "there is no ledger" in cli("guard", expect=2).stderr
    cli.configure("[kinds.guard]\npolicy = 'webhook'")
    assert "for workers" in cli("run", "true", expect=2).stderr
