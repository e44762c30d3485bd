"""One instance for the whole project: settings, discovery, names, commands and checks."""

import json

import pytest

from tests.support.waiting import wait_for

CLEANUP = """
    from pseudocron import task

    @task
    def cleanup():
        return __name__
"""


def test_the_site_runs_what_views_commands_and_schedules_queue(site):
    site.configure("PSEUDOCRON = {'threads': 2}")
    site.write(
        "blog/tasks.py",
        """
        from pseudocron import recurring, task

        say = task(name="say")(note)

        @recurring(1)
        def tick():
            note("tick")
        """,
    )
    site.write(
        "blog/apps.py",
        """
        from django.apps import AppConfig
        from pseudocron import PseudoCron

        class Blog(AppConfig):
            name = "blog"

            def ready(self):
                assert PseudoCron().runtime.settings.threads == 2
        """,
    )
    site.write(
        "blog/management/commands/greet.py",
        """
        from django.core.management import BaseCommand
        from blog.tasks import say

        class Command(BaseCommand):
            def handle(self, **options):
                say.enqueue("command")
        """,
    )
    site.write(
        "mysite/urls.py",
        """
        from django.http import HttpResponse
        from django.urls import path
        from pseudocron import add_task_to_queue

        def view(request):
            return HttpResponse(add_task_to_queue("say", {"text": "view"}).state)

        urlpatterns = [path("", view)]
        """,
    )
    site.manage("greet")
    assert site.serve().request() == (200, "waiting")
    wait_for(lambda: set(site.project.notes()) == {"command", "view", "tick"})


def test_setup_alone_gives_the_instance_and_opens_nothing(site):
    site.script("""
        import os, threading
        from pathlib import Path
        from pseudocron import add_task_to_queue, context

        assert threading.active_count() == 1 and not Path("instance").exists()
        root = Path.cwd()
        os.chdir("shop")
        assert add_task_to_queue("shop.ship", {"order_id": 1}).max_attempts == 20
        assert context.current_runtime().store.location == f"sqlite:///{root}/instance/pseudocron/store.db"
    """)


def test_tasks_have_their_apps_label_and_a_bare_name_works_while_it_is_clear(site):
    site.write("blog/tasks.py", CLEANUP)
    site.configure("INSTALLED_APPS.remove('pseudocron.django')")
    site.script("""
        from mysite.wsgi import application
        from blog.tasks import cleanup

        assert cleanup.enqueue().name == "cleanup"
    """)
    site.configure("INSTALLED_APPS.append('pseudocron.django')")
    site.write("shop/more.py", CLEANUP)
    site.script("""
        from pseudocron import add_task_to_queue, find_jobs, on, run_due
        from blog.tasks import cleanup

        assert add_task_to_queue("cleanup").name == cleanup.name == "blog.cleanup"
        run_due()
        assert {(job.name, job.result) for job in find_jobs()} == {
            ("cleanup", "blog.tasks"), ("blog.cleanup", "blog.tasks")
        }

        from shop.more import cleanup as other

        jobs = other.enqueue(), cleanup.enqueue(), add_task_to_queue("cleanup")
        run_due()
        assert [job.refresh().result for job in jobs] == ["shop.more", "blog.tasks", None]

        on("my_execute_task_cleanup")(lambda args: "its own")
        on("my_execute_task_ship")(lambda args: "its own")
        ship = add_task_to_queue("ship")
        run_due()
        assert jobs[2].refresh().result == ship.refresh().result == "its own"
    """)


def test_a_bare_name_keeps_a_tasks_annotations(site):
    site.write(
        "blog/tasks.py",
        """
        from dataclasses import dataclass
        from pseudocron import task

        @dataclass
        class Post:
            title: str

        @task
        def publish(post: Post) -> Post:
            return Post(post.title.upper())
        """,
    )
    site.script("""
        from blog.tasks import Post
        from pseudocron import add_task_to_queue, run_due

        job = add_task_to_queue("publish", {"post": Post("hello")})
        run_due()
        assert job.refresh().result == Post("HELLO")
    """)


def test_manage_py_has_every_command(site):
    assert "copy-store" in site.manage("cron", "--help")
    site.manage("cron", "task", "add", "shop.ship", '{"order_id": 1}', "--settings", "mysite.settings")
    assert json.loads(site.run("-m", "pseudocron", "status", "--format", "json"))["jobs"]["waiting"] == 1
    assert "Did you mean 'status'" in site.manage("cron", "statu", code=2)
    site.script("""
        import io, json, pytest
        from django.core.management import CommandError, call_command
        from pseudocron import context
        from shop.tasks import ship

        call_command("cron", "task", "list", "--format", "json", stdout=(out := io.StringIO()))
        assert [job["name"] for job in json.loads(out.getvalue())] == ["shop.ship"]
        with pytest.raises(CommandError, match="no command"):
            call_command("cron", "statu")
        assert ship.enqueue(2).refresh() and not context.current_runtime().closed
    """)


def test_checks_name_what_is_miswired(site):
    assert "no issues" in site.manage("check") and not (site.folder / "instance").exists()
    site.write("mysite/wsgi.py", "application = None")
    site.configure("PSEUDOCRON = {'store': 'django://default'}; PSEUDOCRON_THREADS = 2")
    output = site.manage("check", code=1)
    assert "(pseudocron.E001) store is django://default" in output
    assert "pseudocron.W001" in output and "pseudocron.W002" in output
    site.configure("PSEUDOCRON = {'THREADS': 2}")
    assert "Django's PSEUDOCRON is unknown. Did you mean 'threads'" in site.manage("check", code=1)


def test_a_check_says_that_runserver_serves_a_file_that_is_not_wrapped(site):
    site.write("mysite/asgi.py", "application = PseudoCron(application)")
    site.write("mysite/wsgi.py", "application = None")
    site.write("daphne/__init__.py", "")
    site.script("""
        from django.core.checks import run_checks
        from django.test import modify_settings, override_settings

        (warning,) = run_checks()
        assert warning.id == "pseudocron.W003" and "End wsgi.py with" in warning.hint
        with modify_settings(INSTALLED_APPS={"prepend": "daphne"}):
            with override_settings(ASGI_APPLICATION="mysite.asgi.application"):
                assert run_checks() == []
    """)


def test_a_setting_that_only_the_server_would_see_is_refused(site):
    site.configure("PSEUDOCRON = {'threads': 2}")
    site.script("""
        import pytest
        from django.core.wsgi import get_wsgi_application
        from pseudocron import PseudoCron, SettingsError

        assert PseudoCron(get_wsgi_application(), threads=2).runtime is PseudoCron().runtime
        with pytest.raises(SettingsError, match="test_store cannot be"):
            PseudoCron(get_wsgi_application(), test_store="django://default")
        with pytest.raises(SettingsError, match="would not see store= given here"):
            PseudoCron(get_wsgi_application(), store="sqlite:///other.db")
    """)


def test_a_project_with_only_the_line_is_told_what_it_lacks(site):
    site.configure("INSTALLED_APPS.remove('pseudocron.django')")
    assert 'Add "pseudocron.django"' in site.script("from shop.tasks import ship; ship.enqueue(1)", code=1)
    assert "Nothing has imported shop.tasks" in site.run("-m", "pseudocron", "--app", "mysite.wsgi", "doctor")


def test_jobs_in_an_earlier_default_store_stop_the_start_until_they_are_copied(site, postgres):
    site.script("from shop.tasks import ship; ship.enqueue(1)")
    site.use_database(postgres)
    assert "copy-store" in site.script("import mysite.wsgi", code=1)
    output = site.manage("check", code=1)
    assert "pseudocron.E002" in output
    site.manage(*output.partition("python manage.py ")[2].splitlines()[0].split())
    site.script("""
        from mysite.wsgi import application

        assert application.runtime.store.location.startswith("postgresql://")
        assert [job.args for job in application.find_jobs()] == [{"order_id": 1}]
    """)


@pytest.mark.parametrize("settings", ["{}", "{'store': 'sqlite:///jobs.db'}"])
def test_so_do_events_under_the_working_directory(site, settings):
    site.configure(f"INSTALLED_APPS.remove('pseudocron.django'); PSEUDOCRON = {settings}")
    site.script("from mysite.wsgi import application; application.schedule_single_event(2e9, 'later')")
    site.configure("INSTALLED_APPS.append('pseudocron.django'); BASE_DIR /= 'mysite'")
    assert f"left behind in sqlite:///{site.folder}/instance/" in site.script("import mysite.wsgi", code=1)


@pytest.mark.parametrize("installed", [True, False])
def test_a_job_process_loads_the_project_and_its_views(site, installed):
    if not installed:
        site.configure("INSTALLED_APPS.remove('pseudocron.django')")
    site.write(
        "mysite/urls.py",
        """
        import os
        from pseudocron import task

        urlpatterns = []
        pid = task(name="pid", isolate=True)(lambda: os.getpid())
        """,
    )
    site.script("""
        import os
        from mysite import urls, wsgi
        from pseudocron import run_due

        del wsgi.application  # as when other middleware wraps it
        job = urls.pid.enqueue()
        run_due()
        assert job.wait(60).result not in (None, os.getpid())
    """)
