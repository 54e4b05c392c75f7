"""`attempt`, and what an operator can do with a guarded job."""

import asyncio
import pickle
import smtplib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Barrier

import httpx
import pytest
from guard_loops import fail, hammer, refusal, settings, succeed

from retryledger import AsyncLedger, Config, InvalidInput, Kind, Ledger, NotDue, Select


def test_a_decorator_takes_its_key_from_the_arguments(ledger, clock):
    sent = []

    @ledger.attempt("send-mail", key=lambda order, **_: order)
    def send(order, *, works):
        sent.append(order)
        if not works:
            raise smtplib.SMTPServerDisconnected
        return "sent"

    def try_7():
        with suppress(smtplib.SMTPException):
            send(7, works=False)

    refused = hammer(try_7, clock)[-1]
    assert send(8, works=True) == "sent"
    assert (send.__name__, sent) == ("send", [7] * 6 + [8])
    job = ledger.job(Select(kind="send-mail", key="7"))
    assert (job.id, job.due_at) == (refused.job_id, refused.run_at)
    copied = pickle.loads(pickle.dumps(refused))
    assert (str(copied), copied.run_at, copied.reason) == (str(refused), refused.run_at, "backoff")


def test_async_code_has_both_forms(tmp_path, clock):
    ledger = AsyncLedger(tmp_path / "ledger.db", config=settings(), clock=clock)

    @ledger.attempt("work", key=1)
    async def work():
        await asyncio.sleep(0)
        raise TimeoutError

    async def main():
        for _ in range(4):
            with pytest.raises(TimeoutError):
                await work()
        with pytest.raises(NotDue):
            async with ledger.attempt("work", key=1):
                pytest.fail("it was let through")
        audit = await ledger.audit()
        await ledger.close()
        return audit.submissions, audit.refused

    assert asyncio.run(main()) == (4, 1)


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
            self.response = {"ResponseMetadata": {"HTTPStatusCode": 503, "HTTPHeaders": headers}}

    response = httpx.Response(429, headers={"Retry-After": "40"})
    errors = [ClientError(), httpx.HTTPStatusError("", request=None, response=response)]
    for key, error in enumerate(errors):
        fail(ledger, key=key, error=error)
        assert clock.until(refusal(lambda key=key: succeed(ledger, key=key)).run_at) == 40


def test_a_hold_is_shared_survives_a_restart_and_is_lifted_by_retry(open_ledger, shared_db, clock):
    with open_ledger(shared_db) as first:
        hammer(lambda: fail(first, key=1), clock, 1300, 100)
    second, operator = open_ledger(shared_db), open_ledger(shared_db)
    assert refusal(lambda: succeed(second, key=1)).reason == "backoff"
    [receipt] = operator.retry(Select(key="1"))
    assert receipt.status == "queued"
    assert len(hammer(lambda: fail(second, key=1), clock, 0.625)) == 1


def test_a_circuit_is_shared_survives_a_restart_and_is_lifted_by_retry(open_ledger, shared_db):
    one, other = open_ledger(shared_db), open_ledger(shared_db)
    for key in range(20):
        fail((one, other)[key % 2], key=key)
    restarted = open_ledger(shared_db)
    assert refusal(lambda: succeed(restarted, key="new")).reason == "circuit"
    one.retry(Select(key="3"))
    assert refusal(lambda: succeed(restarted, key="new")) is None


def test_only_a_forced_retry_passes_the_servers_word(ledger):
    response = httpx.Response(429, headers={"Retry-After": "40"})
    fail(ledger)
    fail(ledger, error=httpx.HTTPStatusError("", request=None, response=response))
    ledger.retry(ledger.jobs())
    assert refusal(lambda: succeed(ledger)).reason == "retry_after"
    ledger.retry(ledger.jobs(), force=True)
    assert refusal(lambda: succeed(ledger)) is None


def test_a_pause_refuses_until_resumed_and_a_cancel_ends_the_episode(ledger, clock):
    fail(ledger)
    [job] = ledger.jobs()
    ledger.pause(job)
    clock.wait(86_400)
    assert refusal(lambda: succeed(ledger)).reason == "paused"
    ledger.resume(job)
    assert len(hammer(lambda: fail(ledger), clock, 0.625)) == 1
    ledger.cancel(job)
    assert len(hammer(lambda: fail(ledger), clock, 0.625)) == 1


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


def test_refusals_are_counted_without_an_event_each(ledger, clock):
    assert len(hammer(lambda: fail(ledger), clock, 0.5, 1 / 1024)) == 508
    assert ledger.audit().refused == 508
    assert ledger.rebuild() < 15
