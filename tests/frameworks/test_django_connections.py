def test_a_job_treats_djangos_connections_as_a_request_does(project):
    output = project.python("""
        import django
        from django.conf import settings
        from django.db import connection, transaction
        from pseudocron import PseudoCron, on
        from pseudocron.testing import Harness

        settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "shop.db"}})
        django.setup()
        cron = PseudoCron(store="sqlite:///jobs.db")
        on("my_execute_task_query")(lambda args: connection.cursor().execute("SELECT 1") and None)

        def still_open_after_a_job():
            cron.add_task_to_queue("query")
            assert Harness().drain(raise_errors=True) == 1
            return connection.connection is not None and not connection.closed_in_transaction

        print(still_open_after_a_job())
        with transaction.atomic():
            print(still_open_after_a_job())
    """)
    assert output.split() == ["False", "True"]
