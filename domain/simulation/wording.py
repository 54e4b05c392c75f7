"""A policy's retries in numbers and in words, for wherever a policy is named."""

from retryledger.domain.policy import Policy
from retryledger.domain.time import spoken

_WAITS_LISTED = 4


def waits_of(policy: Policy, attempts: int) -> list[float]:
    """The waits between that many attempts, before jitter."""
    return [policy.backoff(count) for count in range(1, attempts)]


def spelled_out(policy: Policy) -> str:
    """Such as "3 attempts, waiting 2 min and 4 min; at most 24 requests a day for each job"."""
    cap = policy.max_attempts
    if cap == 1:
        parts = ["1 attempt"]
    else:
        parts = [f"{f'{cap:,}' if cap else 'unlimited'} attempts, {_waits(policy)}"]
    if policy.circuit and cap:
        parts.append(f"then a pause of {spoken(policy.circuit)} and a new start")
    if policy.classes:
        parts.append(f"rules of their own for {', '.join(policy.classes)}")
    if not policy.retry_after_statuses:
        parts.append("Retry-After is ignored")
    if policy.budget:
        parts.append(f"at most {policy.budget:,} a day for each job")
    return "; ".join(parts)


def _waits(policy: Policy) -> str:
    count = policy.max_attempts - 1 if policy.max_attempts else 10**6
    first, last = policy.backoff(1), policy.backoff(count)
    if not last:
        return "with no wait"
    if first == last:
        return f"waiting {spoken(first)}" + " each time" * (count > 1)
    if count <= _WAITS_LISTED:
        *earlier, final = map(spoken, waits_of(policy, count + 1))
        return f"waiting {', '.join(earlier)} and {final}"
    if policy.delays:
        return f"with waits that grow from {spoken(first)} to {spoken(last)}"
    factor = "twice" if policy.multiplier == 2 else f"{policy.multiplier:g} times"
    return f"waiting {spoken(first)}, then {factor} as long each time, up to {spoken(last)}"
