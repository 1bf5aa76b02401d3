import os

import hypothesis
import pytest

pytest.register_assert_rewrite("reference")

from machines import Machine  # noqa: E402
from ranks import Ranks  # noqa: E402

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")

# With `-n 2 --dist loadgroup`, these run beside the rest. None of them has a deadline that a
# busy machine could miss.
ASIDE = """
bench collectives compile cuda doctor kernels launchers layout npu_wheel packaging plugins
quick_compiles reductions rocm training
"""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        lane = "aside" if item.path.stem.removeprefix("test_") in ASIDE.split() else "ranks"
        item.add_marker(pytest.mark.xdist_group(lane))


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    launcher = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_", "TORCHELASTIC_")
    for name in list(os.environ):
        if name.startswith(("ACCEL_", "SLURM_", "OMPI_COMM_", "PMI_", "PMIX_", *launcher)):
            monkeypatch.delenv(name)


@pytest.fixture(scope="module", params=["shm", "gloo"])
def transport(request):
    return request.param


@pytest.fixture(scope="module")
def pair(transport):
    """Two ranks shared by a module's tests, which must leave the group healthy."""
    with Ranks(2, transport) as ranks:
        yield ranks


@pytest.fixture(scope="module")
def trio(transport):
    with Ranks(3, transport) as ranks:
        yield ranks


@pytest.fixture
def machine(monkeypatch, tmp_path):
    return Machine(monkeypatch, tmp_path)
