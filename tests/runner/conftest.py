import pytest

from pseudocron import PseudoCron
from tests.runner.parts import prepare
from tests.support.crew import Crew


@pytest.fixture
def crew(address, tmp_path):
    with Crew(tmp_path, prepare, **address.settings) as found:
        yield found
    print(found.output[-5000:])


@pytest.fixture
def queue(crew):
    """The test's own view of the crew's store. It runs nothing."""
    cron = PseudoCron(produce_only=True, **crew.settings)
    yield cron
    cron.close()
