import pytest

from pseudocron import PseudoCron
from tests.isolation.sites import APP, TASKS
from tests.support.project import Project
from tests.support.stores import throwaway


@pytest.fixture
def address(request, tmp_path):
    """SQLite, unless a test's parameter names another kind."""
    with throwaway(getattr(request, "param", "sqlite"), tmp_path) as found:
        yield found


@pytest.fixture
def project(address, tmp_path):
    found = Project(tmp_path)
    found.environ |= address.environ
    found.write("tasks.py", TASKS)
    found.write("web.py", APP)
    yield found
    found.close()


@pytest.fixture
def queue(address):
    """The test's own view of the site's store. It runs nothing."""
    return PseudoCron(produce_only=True, **address.settings)


@pytest.fixture
def add(queue):
    return lambda name, way=None, **options: queue.add_task_to_queue(
        name, {"way": way} if way else {}, **options
    )
