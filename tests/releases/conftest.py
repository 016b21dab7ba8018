import pytest

from tests.releases.storage import RELEASES, noted, unpack


def pytest_generate_tests(metafunc):
    """A test runs for each release, and one that is marked `each(TOPIC)` for each entry that it noted."""
    if mark := metafunc.definition.get_closest_marker("each"):
        cases = [
            pytest.param(release, name, then, id=f"{release.name}-{name}")
            for release in RELEASES
            for name, then in noted(release, *mark.args).items()
        ]
        metafunc.parametrize(("release", "name", "then"), cases)
    elif "release" in metafunc.fixturenames and not _is_parametrized_by_release(metafunc):
        metafunc.parametrize("release", RELEASES, ids=lambda release: release.name)


def _is_parametrized_by_release(metafunc):
    return any("release" in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))


def pytest_configure(config):
    config.addinivalue_line("markers", "each(topic): run for each entry that a stored release noted")


@pytest.fixture
def root(release, tmp_path):
    """A copy of the release's files, which the test may change."""
    return unpack(release / "files", tmp_path.resolve())
