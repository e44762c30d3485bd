import logging
from logging.handlers import BufferingHandler

from flask import Flask

from pseudocron import PseudoCron, on
from pseudocron.log import JobFields


def fields(record):
    return record.job_id, record.hook, record.attempt


def test_a_failure_is_logged_with_its_job_and_without_its_args(sqlite_address, clock, caplog):
    app, handler = Flask("log_fields"), BufferingHandler(100)
    app.logger.addHandler(handler)
    cron = PseudoCron(app, clock=clock, **sqlite_address.settings)
    on("my_execute_task_mail")(lambda args: 1 / 0)
    job = cron.add_task_to_queue("mail", {"password": "hunter2"})
    cron.run_due()
    clock.advance(60)
    cron.run_due()
    expected = [(job.id, "my_execute_task_mail", attempt) for attempt in (1, 2)]
    for records in caplog.records, handler.buffer:
        assert [fields(one) for one in records if one.name == "pseudocron.job"] == expected
    assert "ZeroDivisionError" in caplog.text
    assert "hunter2" not in caplog.text


def test_the_filter_gives_the_fields_to_the_apps_own_records(local_cron):
    logger, handler = logging.Logger("shop"), BufferingHandler(100)
    handler.addFilter(JobFields())
    logger.addHandler(handler)
    on("my_execute_task_mail")(lambda args: logger.info("inside"))
    job = local_cron.add_task_to_queue("mail")
    local_cron.run_due()
    logger.info("outside")
    assert list(map(fields, handler.buffer)) == [(job.id, "my_execute_task_mail", 1), (None, None, None)]
