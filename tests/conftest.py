import anyio
import pytest
from hypothesis import HealthCheck, settings

from tests.support.browser import chromium
from tests.support.server import StandIn

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a two-layer Llama."""
    from tests.support.tiny import build_model

    return build_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def server():
    with StandIn() as running:
        yield running


@pytest.fixture
def waits(monkeypatch):
    """The pauses between a served model's attempts, noted and all but skipped."""

    async def note(seconds):
        noted.append(seconds)
        await anyio.sleep(0.001)

    noted = []
    monkeypatch.setattr("mage_sdk.models.served.model.sleep", note)
    return noted


@pytest.fixture(scope="module")
def browser():
    """It keeps an event loop running, so a module that uses it can start none while it is open."""
    with chromium() as running:
        yield running
