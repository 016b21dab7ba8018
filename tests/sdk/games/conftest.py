import pytest

from tests.support.tasks import task_folder, tasks  # noqa: F401


@pytest.fixture(autouse=True)
def _own_tasks(tasks):  # noqa: F811
    pass
