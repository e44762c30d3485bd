"""What importing the package loads, and how its names look to pickle and to servers."""

import copy
import pickle
from importlib.util import find_spec
from unittest import mock

import pytest

import pseudocron
from tests.support.needs import give_up


def test_the_plugins_load_almost_nothing_in_a_project_that_does_not_use_us(project):
    project.write(
        "test_other.py",
        """
        import sys
        import alembic.autogenerate
        import pytest

        @pytest.mark.parametrize("turn", [1, 2])
        def test_it(turn):
            assert {"pseudocron.pytest_plugin", "pseudocron.integrations.alembic"} <= set(sys.modules)
            assert len([name for name in sys.modules if name.startswith("pseudocron")]) <= 7
            assert "flask" not in sys.modules
        """,
    )
    run = project.start("python", "-m", "pytest")
    assert run.wait(90) == 0, run.output


def test_names_are_found_in_every_way_before_any_is_loaded(project):
    for code in "from pseudocron import *; task, Fail", "import pseudocron; assert 'on' in dir(pseudocron)":
        project.python(code)


def test_a_misspelt_name_is_an_error_and_undoes_no_patch():
    with mock.patch("pseudocron.get_job") as patched:
        with pytest.raises(AttributeError, match="get_jobb"):
            pseudocron.get_jobb  # noqa: B018
        assert pseudocron.get_job is patched


def test_a_task_goes_to_a_process_pool(project):
    project.write(
        "work.py",
        """
        from pseudocron import task

        @task
        def double(n): return 2 * n

        def halve(n): return n // 2
        halve_later = task(halve)

        class Tools:
            @staticmethod
            @task
            def negate(n): return -n
        """,
    )
    output = project.python(
        """
        import multiprocessing, pickle
        from concurrent.futures import ProcessPoolExecutor
        from pseudocron import PseudoCron
        from work import Tools, double, halve_later

        PseudoCron(store="sqlite:///jobs.db")
        assert pickle.loads(pickle.dumps(double)) is double
        assert pickle.loads(pickle.dumps(double.using(queue="slow"))).enqueue(1).queue == "slow"
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            tasks = double, double.using(delay=1), halve_later, Tools.negate
            print([pool.submit(one, 4).result() for one in tasks])
        """
    )
    assert output == "[8, 8, 2, -4]\n"


def test_a_local_task_can_be_copied_but_not_pickled_like_a_local_function():
    @pseudocron.task
    def double(n):
        return 2 * n

    assert copy.deepcopy(double)(4) == 8
    with pytest.raises((AttributeError, pickle.PicklingError), match="local"):
        pickle.dumps(double)


def test_litestars_command_works_on_a_wrapped_app(project):
    if not find_spec("litestar"):
        give_up("litestar is not installed")
    project.write(
        "web.py",
        """
        from litestar import Litestar, get
        from pseudocron import PseudoCron

        @get("/orders")
        async def orders() -> str: return ""

        app = PseudoCron(Litestar([orders]))
        """,
    )
    run = project.start("python", "-m", "litestar", "--app", "web:app", "routes")
    assert run.wait(90) == 0, run.output
    assert "/orders" in run.output
