"""Only a site that uses one of APScheduler's triggers pays for importing it."""

SITE = """
    import sys
    from flask import Flask
    from pseudocron import PseudoCron, crontab, recurring, task

    app = Flask(__name__)
    cron = PseudoCron(app)
    report = task(lambda: None, name="report")
    for number, when in enumerate([60, "hourly", "0 7 * * *", crontab("0 7 * * *", "Europe/Berlin")]):
        recurring(when, name=f"declared{number}")(lambda: None)
        cron.schedule_task("report", when, key=number)
    cron.run_due()
    listed = app.test_cli_runner().invoke(args=["cron", "schedule", "list", "--format", "count"])
    print(listed.output.strip(), "apscheduler" in sys.modules)
"""


def test_apscheduler_is_imported_only_for_its_own_triggers(sqlite_address, project):
    project.environ |= sqlite_address.environ
    project.write("pseudocron.toml", '[[schedules]]\nhook = "declared0"\nwhen = "@daily"')
    assert project.python(SITE).split() == ["8", "False"]
    project.python("""
        from apscheduler.triggers.cron import CronTrigger
        from pseudocron import PseudoCron

        PseudoCron(produce_only=True).schedule_task("report", CronTrigger(hour=7, timezone="UTC"), key="own")
    """)
    assert project.python(SITE).split() == ["9", "True"]
