import pytest

from retryledger import HostLimits, Policy
from retryledger.domain.spellings import HostLimitsSpellings, PolicySpellings


@pytest.mark.parametrize(
    ("model", "spellings"), [(Policy, PolicySpellings), (HostLimits, HostLimitsSpellings)]
)
def test_type_checkers_know_every_setting(model, spellings):
    assert set(spellings.__annotations__) == set(model.model_fields)
