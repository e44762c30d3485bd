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


def test_a_published_task_is_sent_only_at_the_commit(site):
    site.configure("PSEUDOCRON = {'broker': 'amqp://127.0.0.1:1'}")
    site.script(f"""{PREPARE}
        from pseudocron import publish_task

        sent = []
        context.current_runtime().process.publisher.publish = lambda body, name: sent.append(name)
        with transaction.atomic():
            publish_task("shop.ship", {{"order_id": 1}}, message_id="kept")
            with pytest.raises(ZeroDivisionError), transaction.atomic():
                publish_task("shop.ship", {{"order_id": 2}}, message_id="undone")
                1 / 0
            assert sent == []
        assert sent == ["kept"]
    """)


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


def test_every_write_but_a_lock_follows_the_transaction_which_sees_it_at_once(site, database):
    site.script(f"""{PREPARE}
        import time
        from concurrent.futures import ThreadPoolExecutor
        from asgiref.sync import async_to_sync
        import pseudocron as pc

        when = int(time.time()) + 5000
        cancelled, deleted, sent = (ship.using(delay=60).enqueue(n) for n in range(3))
        pc.update_option("old", 1)
        pc.schedule_single_event(when, "old")
        ship.schedule("hourly", key="old", kwargs={{"order_id": 1}})

        def write():
            assert pc.add_option("new", 1) and not pc.add_option("new", 2) and pc.delete_option("old")
            async_to_sync(pc.aset_transient)("new", 1, 60)
            assert pc.schedule_single_event(when, "new") and not pc.schedule_single_event(when + 1, "new")
            assert pc.unschedule_hook("old") == 1
            ship.schedule("hourly", key="new", kwargs={{"order_id": 1}})
            assert ship.unschedule("old") and pc.pause(queue="other") and not pc.pause(queue="other")
            assert cancelled.cancel().state == ship.enqueue(9).cancel().state == "cancelled"
            deleted.delete()
            sent.send("paid")

        def own_view():
            options = pc.get_option("old"), pc.get_option("new"), pc.get_transient("new")
            return *options, pc.next_scheduled("old"), pc.next_scheduled("new")

        def others_view():
            store = context.current_runtime().store
            records = store.scan([lane for lane in store.lanes("") if lane != "expiring"], 100)
            return {{one.key: one.rev for one in records}}, ThreadPoolExecutor().submit(own_view).result()

        before, after = others_view(), (None, 1, 1, None, when)
        with pytest.raises(ZeroDivisionError), transaction.atomic():
            write()
            assert pc.acquire_lock("lock") and own_view() == after and others_view() == before
            1 / 0
        assert others_view() == before and not pc.acquire_lock("lock")

        with transaction.atomic():
            pc.update_option("kept", 1)
            with pytest.raises(ZeroDivisionError), transaction.atomic():
                pc.update_option("kept", 2)
                write()
                1 / 0
            assert pc.get_option("kept") == 1 and own_view() == before[1]
            write()
        assert others_view()[1] == after and pc.get_option("kept") == 1 and pc.resume(queue="other")
        assert waiting() == [2] and sent.refresh().data.messages == 1 and pc.get_job(deleted.id) is None
        assert len(find_jobs(state="cancelled")) == 2
        assert ship.unschedule("new") and not ship.unschedule("old")
    """)


@joined_or_not
def test_a_duplicate_has_its_holders_id_at_once(site, database):
    site.script(f"""{PREPARE}
        holder = ship.using(unique="held").enqueue(1)
        with transaction.atomic():
            jobs = [ship.using(unique=key).enqueue(2) for key in ("held", "new", "new")]
            ids = [job.id for job in jobs]
            assert [job.duplicate for job in jobs] == [True, False, True]
        assert ids == [job.refresh().id for job in jobs] == [holder.id, ids[1], ids[1]]
    """)


@pytest.mark.parametrize("database", ["mysql"], indirect=True)
def test_a_deadlock_that_is_caught_does_not_commit_the_rest_of_the_block(site, database):
    site.script(f"""{PREPARE}
        import threading
        from concurrent.futures import ThreadPoolExecutor
        from pseudocron import StoreError, update_option

        waiting()
        both_have_one = threading.Barrier(2)

        def take(first, second):
            with transaction.atomic():
                Order.objects.create(state=first)
                update_option(first, first)
                both_have_one.wait(20)
                try:
                    update_option(second, first)
                except StoreError:
                    pass
                Order.objects.create(state=first)

        with ThreadPoolExecutor() as pool:
            errors = [one.exception() for one in (pool.submit(take, *"ab"), pool.submit(take, *"ba"))]
        assert {{type(error) for error in errors}} == {{type(None), transaction.TransactionManagementError}}
        assert sorted(order.state for order in Order.objects.all()) in (["a", "a"], ["b", "b"])
    """)
