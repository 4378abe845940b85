import pytest
from hypothesis import HealthCheck, settings

import shaped

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(params=["native", "reference"])
def dev(request):
    """Each of the two CPU backends."""
    return shaped.Cpu(native=request.param == "native")


@pytest.fixture(autouse=True)
def _seeded():
    shaped.seed(0)
