"""An enqueue inside `atomic()`."""

import pytest

# MySQL joins the transaction as PostgreSQL does. With SQLite, the store is elsewhere.
joined_or_not = pytest.mark.parametrize("database", ["sqlite", "postgres"], indirect=True)

PREPARE = """
        import pytest
        from django.core.management import call_command
        from django.db import connection, transaction
        from pseudocron import InvalidInput, context, find_jobs, run_due
        from shop.models import Order
        from shop.tasks import ship

        call_command("migrate", run_syncdb=True, verbosity=0)

        def waiting():
            return sorted(job.args["order_id"] for job in find_jobs(state="waiting"))
"""


def test_a_job_follows_the_transaction_and_its_savepoints(site, database):
    site.script(f"""{PREPARE}
        with transaction.atomic():
            order = Order.objects.create()
            first = ship.enqueue(order.id)
            with pytest.raises(ZeroDivisionError), transaction.atomic():
                ship.enqueue(20)
                1 / 0
            with transaction.atomic():
                ship.using(after=first).enqueue_many([{{"order_id": 30}}, {{"order_id": 31}}])
            one, same = (ship.using(unique="key").enqueue(40) for _ in range(2))
            assert waiting() == []
            if "{database}" != "sqlite":
                with connection.cursor() as cursor:
                    cursor.execute("SELECT count(*) FROM pseudocron_records WHERE payload LIKE '%order_id%'")
                    assert cursor.fetchone() == (4,)
        assert waiting() == [order.id, 30, 31, 40] and same.duplicate and same == one

        with pytest.raises(ZeroDivisionError), transaction.atomic():
            ship.enqueue(50)
            ship.using(on_commit=False).enqueue(60)
            1 / 0
        assert waiting() == [order.id, 30, 31, 40, 60]

        run_due()
        assert waiting() == [] and Order.objects.get().state == "shipped"
        assert context.current_runtime().store.location.startswith("{database}")
    """)


@joined_or_not
def test_a_callback_of_the_app_that_raises_costs_no_job(site, database):
    site.script(f"""{PREPARE}
        with pytest.raises(ZeroDivisionError), transaction.atomic():
            transaction.on_commit(lambda: 1 / 0)
            first = ship.enqueue(1)
            with pytest.raises(KeyError), transaction.atomic():
                ship.enqueue(2)
                raise KeyError
            ship.using(after=first).enqueue(3)
        assert waiting() == [1, 3]
    """)


@joined_or_not
def test_the_apps_callbacks_keep_their_order_and_a_joined_job_only_adds_one(site, database):
    site.script(f"""{PREPARE}
        called = []
        with transaction.atomic():
            for number in range(3):
                transaction.on_commit(lambda number=number: called.append(number))
                before = list(connection.run_on_commit)
                ship.enqueue(number)
                assert "{database}" == "sqlite" or connection.run_on_commit[:-1] == before
        assert called == waiting() == [0, 1, 2]
    """)


def test_with_autocommit_off_a_job_for_a_store_elsewhere_is_queued_at_once(site):
    site.script(f"""{PREPARE}
        transaction.set_autocommit(False)
        with transaction.atomic():
            ship.enqueue(1)
            assert waiting() == [1]
    """)


def test_in_transaction_counts_only_this_threads_own_blocks(site):
    site.configure("DATABASES['other'] = {**DATABASES['default'], 'NAME': BASE_DIR / 'other.sqlite3'}")
    site.write(
        "shop/tests.py",
        """
        from concurrent.futures import ThreadPoolExecutor
        from django.db import transaction
        from django.test import TestCase, TransactionTestCase
        from pseudocron.frameworks.django import in_transaction

        class Blocks:
            databases = "__all__"

            def test_blocks(self):
                for alias in "default", "other":
                    assert not in_transaction()
                    with transaction.atomic(alias), ThreadPoolExecutor() as pool:
                        assert in_transaction() and not pool.submit(in_transaction).result()
                assert not in_transaction()

        class InTestCase(Blocks, TestCase): ...
        class InTransactionTestCase(Blocks, TransactionTestCase): ...
        """,
    )
    assert "Ran 2 tests" in site.manage("test")


def test_in_transaction_is_false_where_django_is_only_imported(project):
    code = (
        "import django.db; from pseudocron.frameworks.django import in_transaction; print(in_transaction())"
    )
    assert project.python(code) == "False\n"


def test_with_two_databases_a_job_waits_for_both(site):
    site.configure("DATABASES['other'] = {**DATABASES['default'], 'NAME': BASE_DIR / 'other.sqlite3'}")
    site.script(f"""{PREPARE}
        with transaction.atomic("other"):
            with transaction.atomic():
                ship.enqueue(1)
            assert waiting() == []
        with pytest.raises(ZeroDivisionError), transaction.atomic("other"):
            with transaction.atomic():
                ship.enqueue(2)
            1 / 0
        assert waiting() == [1]
    """)


def test_a_job_that_cannot_be_added_at_the_commit_raises_and_costs_no_other(site):
    site.script(f"""{PREPARE}
        from concurrent.futures import ThreadPoolExecutor
        from pseudocron import PseudoCronError

        parent = ship.enqueue(1)
        with pytest.raises(PseudoCronError, match="transaction has committed"), transaction.atomic():
            ship.using(after=parent).enqueue(2)
            ship.enqueue(3)
            ThreadPoolExecutor().submit(parent.delete).result()  # outside this transaction
        assert waiting() == [3]
    """)


@pytest.mark.parametrize("networked_address", ["postgres", "redis"], indirect=True)
def test_a_store_elsewhere_is_written_at_the_commit(site, postgres, networked_address):
    site.use_database(postgres)
    site.configure(f"PSEUDOCRON = {networked_address.settings!r}")
    site.script(f"""{PREPARE}
        with transaction.atomic():
            ship.enqueue(Order.objects.create().id)
            assert waiting() == []
        assert waiting() == [1]
    """)
