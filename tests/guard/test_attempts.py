"""`attempt`, which guards any call."""

import asyncio
import pickle
import smtplib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Barrier

import httpx
import pytest
from guard_loops import fail, refusal, settings, succeed, until_held

from retryledger import AsyncLedger, Config, InvalidInput, Kind, Ledger, NotDue, Select


def test_a_decorator_takes_its_key_from_the_arguments(ledger, clock, tmp_path):
    sent = []

    @ledger.attempt("send-mail", key=lambda to, **_: to)
    def send(to, *, works):
        sent.append(to)
        if not works:
            raise smtplib.SMTPResponseException(421, "try later")
        return "sent"

    until_held(lambda: send("ann@example.com", works=False), clock)
    with pytest.raises(smtplib.SMTPResponseException) as held:
        send("ann@example.com", works=True)
    assert (send("bob@example.com", works=True), send.__name__, len(sent)) == ("sent", "send", 9)
    job = ledger.job(Select(kind="send-mail", key="ann@example.com"))
    copied = pickle.loads(pickle.dumps(held.value))
    assert isinstance(copied, NotDue)
    assert (copied.job_id, copied.run_at, copied.smtp_code) == (job.id, job.due_at, 421)
    ledger.export(tmp_path / "export.jsonl")
    assert "example.com" not in (tmp_path / "export.jsonl").read_text()


def test_async_code_has_both_forms(tmp_path, clock):
    ledger = AsyncLedger(tmp_path / "ledger.db", config=settings(), clock=clock)

    @ledger.attempt("work", key=1)
    async def work():
        await asyncio.sleep(0)
        raise TimeoutError

    async def main():
        for _ in range(8):
            clock.wait(10)
            with pytest.raises(TimeoutError):
                await work()
        await ledger.audit()
        with pytest.raises(NotDue):
            async with ledger.attempt("work", key=1):
                pytest.fail("it was let through")
        audit = await ledger.audit()
        await ledger.close()
        return audit.submissions, audit.refused

    assert asyncio.run(main()) == (8, 1)


def test_a_function_that_would_fail_outside_its_attempt_is_refused(ledger):
    async def later():
        pytest.fail("it ran with no guard")

    def pieces():
        yield

    with pytest.raises(InvalidInput, match="generator"):
        ledger.attempt("work")(pieces)
    with pytest.raises(InvalidInput, match="returns a coroutine"):
        ledger.attempt("work")(lambda: later())()
    assert (ledger.audit().submissions, ledger.jobs()) == (0, [])


def test_one_attempt_may_be_entered_by_many_threads(ledger):
    attempt, inside = ledger.attempt("work"), Barrier(8)

    def work(number):
        with suppress(OSError), attempt:
            inside.wait()
            if number == 0:
                raise OSError

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    [group] = ledger.audit().top
    assert (group.submissions, group.failures) == (8, 1)


def test_an_error_that_carries_a_response_is_judged_by_it(ledger, clock):
    class ClientError(Exception):  # as botocore's
        def __init__(self):
            headers = {"retry-after": "40"}
            self.response = {"ResponseMetadata": {"HTTPStatusCode": 429, "HTTPHeaders": headers}}

    response = httpx.Response(429, headers={"Retry-After": "40"})
    errors = [ClientError(), httpx.HTTPStatusError("", request=None, response=response)]
    for key, error in enumerate(errors):
        fail(ledger, key=key, error=error)
        assert clock.until(refusal(lambda key=key: succeed(ledger, key=key)).run_at) == 40


def test_no_worker_sends_a_guarded_job_or_waits_for_it(tmp_path, server, clock):
    config = Config(kinds={"api": Kind(policy="guard")})
    ledger = Ledger(tmp_path / "ledger.db", config=config, clock=clock)
    server.routes["a"] = 500
    with ledger.guard(httpx.Client(verify=False), kind="default", key="k") as client:
        client.get(server.url("/a"))
    ledger.retry(ledger.jobs())
    ledger.enqueue(server.url("/own"), key="k")  # another job, despite its key
    clock.wait(600)
    with ledger:
        ledger.work(drain=True)
    assert server.counts() == {"/a": 1, "/own": 1}


def test_bad_arguments_are_refused_by_name(open_ledger):
    ledger = open_ledger(kinds={"hook": Kind(policy="webhook")})
    for call, words in (
        (lambda: ledger.guard(httpx.Client), "cannot guard the class Client"),
        (lambda: ledger.guard(object(), mode="dry"), "no mode is called 'dry'"),
        (lambda: ledger.attempt("hook"), "has the policy webhook, which is for workers"),
        (lambda: ledger.attempt("send mail"), "cannot name a kind"),
        (lambda: ledger.attempt(print), "give the attempt a name"),
        (lambda: ledger.attempt("a", key=str).__enter__(), "only when `attempt` is a decorator"),
    ):
        with pytest.raises(InvalidInput, match=words):
            call()
