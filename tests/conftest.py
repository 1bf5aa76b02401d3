import os
from unittest import mock

import filelock
import hypothesis
import pytest

import accel
from accel.attn import choice
from support import accelerators, installs, interpreted, patches, ranks
from support.commands import require_module
from support.machines import Machine
from support.projects import Project

accelerators.install_test_platform()
# Otherwise each rank that compiles would start a pool of processes, on cores that are busy.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
# Otherwise it would also start Python for each of the processor's instruction sets, to try it.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    ranks.Ranks.config = config
    # Without this, every selected test would skip and the run would pass.
    if config.option.markexpr == "gpu" and not accelerators.GPU:
        reason = accel.get_platform("cuda").unusable_reason()
        raise pytest.UsageError(f"the GPU's tests need an NVIDIA GPU: {reason}")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.get_closest_marker("first"))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not accelerators.GPU:
        pytest.skip("needs an NVIDIA GPU")
    for mark in item.iter_markers("imports"):
        require_module(*mark.args)


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in os.environ.keys() - ranks.clean_environment().keys():
        monkeypatch.delenv(name)


@pytest.fixture(scope="module", params=["shm", "gloo"])
def transport(request):
    return request.param


@pytest.fixture
def variables():
    """The ranks' extra environment variables. A test sets them with `support.ranks.given`."""
    return {}


@pytest.fixture
def _launch(transport, variables, monkeypatch):
    for name, value in (ranks.variables_for(transport) | variables).items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def rank(_launch, transport, accel_ctx):
    """Puts a distributed test on `transport`. On an accelerator, new tensors are on the device."""
    if hasattr(accel_ctx, "device"):
        ranks.use_transport(transport)
    return accel_ctx.rank


@pytest.fixture
def started(rank, transport):
    """Initialises a rank of a test with `init=False`. Without a transport, Triton interprets."""
    if transport is None:
        interpreted.install()
    ranks.use_transport(transport)


@pytest.fixture
def transfers_used(rank, monkeypatch):
    """Makes sequence-parallel matmuls fuse at any size. Returns the set of transfers they use."""
    patches.fuse_at_any_size(monkeypatch)
    return patches.record_transfers(monkeypatch)


@pytest.fixture(scope="module")
def pair(transport):
    """Two ranks shared by a module's tests, which must leave the group healthy."""
    with ranks.Ranks(2, transport) as started:
        yield started


@pytest.fixture
def _no_attention_backends_registered():
    with mock.patch.dict(choice._registered, clear=True):
        yield
    choice.backends_of.cache_clear()


@pytest.fixture
def machine(monkeypatch, tmp_path):
    return Machine(monkeypatch, tmp_path)


@pytest.fixture(scope="session")
def wheel(tmp_path_factory, worker_id):
    """A wheel of the checkout. It is built once, in a folder that xdist's workers share."""
    own = tmp_path_factory.getbasetemp()
    folder = (own if worker_id == "master" else own.parent) / "wheel"
    with filelock.FileLock(f"{folder}.lock"):
        return next(folder.glob("*.whl"), None) or installs.build_wheel(folder)


@pytest.fixture(scope="session")
def installed(wheel, tmp_path_factory):
    """The `bin` of an environment that has the wheel."""
    return installs.install(wheel, tmp_path_factory.mktemp("installed"))


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    return installs.install_the_toy(tmp_path_factory.mktemp("toy"))


@pytest.fixture
def project(pytester, installed, monkeypatch):
    return Project(pytester, installed, monkeypatch)
