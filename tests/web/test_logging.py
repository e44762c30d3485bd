"""A failure reaches each handler once, wherever the app has put it."""

import logging
import uuid

import pytest
from flask import Flask

from pseudocron import PseudoCron, on


class Catcher(logging.Handler):
    def __init__(self):
        super().__init__()
        self.errors = []

    def emit(self, record):
        if record.exc_info:
            self.errors.append(record.exc_info[0])


@pytest.fixture
def app():
    return Flask(f"shop{uuid.uuid4().hex}.web", root_path=".")  # loggers outlive tests


def fail_once(app, address):
    cron = PseudoCron(app, **address.settings)
    on("my_execute_task_divide")(lambda args: 1 / 0)
    cron.add_task_to_queue("divide")
    assert cron.run_due() == 1


@pytest.mark.parametrize("places", ["app", "package", "root", "ours", "app root", "app ours", "app job"])
def test_a_handler_hears_a_failure_once(app, sqlite_address, places, request):
    names = {
        "app": app.name,
        "package": app.name[:-4],
        "root": "",
        "ours": "pseudocron",
        "job": "pseudocron.job",
    }
    catcher = Catcher()
    for place in places.split():
        logger = logging.getLogger(names[place])
        logger.addHandler(catcher)
        request.addfinalizer(lambda logger=logger: logger.removeHandler(catcher))
    fail_once(app, sqlite_address)
    assert catcher.errors == [ZeroDivisionError]


def test_a_level_on_our_logger_also_holds_for_the_apps_handlers(app, sqlite_address, caplog):
    app.logger.addHandler(catcher := Catcher())
    with caplog.at_level(logging.CRITICAL, "pseudocron"):
        fail_once(app, sqlite_address)
    assert catcher.errors == []


def test_starting_leaves_the_apps_logger_for_the_app_to_set_up(app, sqlite_address):
    PseudoCron(app, **sqlite_address.settings)
    app.debug = True  # as app.run(debug=True) does
    assert app.logger.level == logging.DEBUG


def test_with_no_logging_set_up_a_failure_is_printed_once(queue, project):
    output = project.python("""
        import web
        web.on("my_execute_task_divide")(lambda args: 1 / 0)
        web.add_task_to_queue("divide")
        web.cron.run_due()
    """)
    assert output.count("Traceback") == 1
    assert "ZeroDivisionError" in output


CONFIGS = {
    "dictConfig": "logging.config.dictConfig({'version': 1})",
    "dictConfig with a handler": "logging.config.dictConfig({'version': 1, 'root': {'handlers': ['out']}, "
    "'handlers': {'out': {'class': 'logging.StreamHandler'}}})",
    "fileConfig": "logging.config.fileConfig('alembic.ini')",
}
INI = """
    [loggers]
    keys = root
    [handlers]
    keys = out
    [formatters]
    keys =
    [logger_root]
    handlers = out
    [handler_out]
    class = StreamHandler
"""


@pytest.mark.parametrize("config", CONFIGS)
def test_configuring_logging_silences_no_failure(queue, project, config):
    project.write("alembic.ini", INI)
    output = project.python(f"""
        import logging.config, web
        {CONFIGS[config]}
        web.on("my_execute_task_divide")(lambda args: 1 / 0)
        web.add_task_to_queue("divide")
        web.cron.run_due()
        ours = logging.getLogger("pseudocron.job")
        print("LOGGER", type(ours) is logging.Logger, ours.disabled)
    """)
    assert output.count("Traceback") == 1
    assert "LOGGER True True" in output


@pytest.mark.parametrize(
    ("silencer", "heard"),
    [
        ("", 1),
        ("ours.setLevel('CRITICAL')", 0),
        ("ours.addFilter(lambda record: False)", 0),
        ("logging.disable()", 0),
    ],
)
def test_without_flask_too_but_a_level_or_filter_does(project, silencer, heard):
    output = project.python(f"""
        import logging.config
        from pseudocron import PseudoCron, task

        cron, ours = PseudoCron(store="sqlite:///jobs.db"), logging.getLogger("pseudocron.job")
        {CONFIGS["dictConfig with a handler"]}
        {silencer}
        task(name="divide")(lambda: 1 / 0).enqueue()
        assert cron.run_due() == 1
    """)
    assert output.count("Traceback") == heard


@pytest.mark.parametrize(
    ("set_up", "line"),
    [
        ("", "WARNING in log: slow job"),
        ("logging.basicConfig()", "WARNING:pseudocron.job:slow job"),
        (
            "logging.basicConfig(level='ERROR'); web.app.logger.setLevel('INFO')",
            "WARNING:pseudocron.job:slow",
        ),
    ],
)
def test_a_warning_about_a_job_goes_once_where_the_apps_warnings_go(queue, project, set_up, line):
    output = project.python(f"""
        import logging, web
        {set_up}
        web.cron.runtime.log(logging.WARNING, "slow job", job={{"job_id": "1"}})
    """)
    assert (line in output, output.count("slow job")) == (True, 1)
