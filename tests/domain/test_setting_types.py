import pytest

from retryledger import HostLimits, Policy
from retryledger.domain.setting_types import HostLimitsArguments, PolicyArguments


@pytest.mark.parametrize(
    ("model", "spellings"), [(Policy, PolicyArguments), (HostLimits, HostLimitsArguments)]
)
def test_type_checkers_know_every_setting(model, spellings):
    assert set(spellings.__annotations__) == set(model.model_fields)
