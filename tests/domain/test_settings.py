"""A setting that cannot apply where it is given is refused, by name."""

import pytest

from retryledger import Config, InvalidInput, Kind, Policy


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Policy(max_attempts=0), "invalid policy: max_attempts"),
        (lambda: Policy.of(healthy_statuses=[404]), "`healthy_statuses` applies only to guards"),
        (lambda: Config(policy={"slow_gap": 1}), "`slow_gap` applies only to guards"),
        (lambda: Policy.of("guard", request_timeout=5), "`request_timeout` applies only to a work"),
        (lambda: Policy.of("guard", delays=[1, 2]), "`delays` applies only to a worker"),
        (lambda: Policy.of("guard", permanent=["timeout"]), "`permanent` applies only"),
        (lambda: Policy.of(delays=[1, 2], base_delay=5), "`delays` or `base_delay`, not both"),
        (lambda: Policy.of(max_attempts=None, circuit="1h"), "opens at `max_attempts`"),
        (lambda: Kind(classify_poll=print), "`classify_poll` needs `poll`"),
        (lambda: Config(kinds={"a": Kind(timezone="Asia/Tokyo")}), "kinds.a: .*`timezone`"),
        (lambda: Config(kinds={"a": Kind(policy="guard", every="1h")}), "`every` applies only"),
        (lambda: Config(kinds={"a": Kind(policy="guard", sign="whsec_YQ")}), "`sign` cannot apply"),
    ],
)
def test_it_is_refused(make, cause):
    with pytest.raises(InvalidInput, match=cause):
        make()


def test_a_kind_with_a_guards_setting_is_a_guards():
    config = Config(kinds={"api": Kind(policy={"healthy_statuses": [404]}, url_budget=9)})
    assert (config.policy_for("api").guarded, config.policy_for().guarded) == (True, False)
