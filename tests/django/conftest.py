import os
import textwrap

import pytest

from tests.support.databases import new_database

SETTINGS = """
import atexit, gc
from pathlib import Path

atexit.register(gc.freeze)  # the collections at exit would take a fifth of each short process's time

BASE_DIR = Path(__file__).resolve().parent.parent
SECRET_KEY = "test"
ALLOWED_HOSTS = ["*"]
ROOT_URLCONF = "mysite.urls"
WSGI_APPLICATION = "mysite.wsgi.application"
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
INSTALLED_APPS = ["shop", "blog", "pseudocron.django"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": BASE_DIR / "db.sqlite3"}}
"""

FILES = {
    "manage.py": """
        import sys
        from django.core.management import execute_from_command_line

        if __name__ == "__main__":
            execute_from_command_line(sys.argv)
    """,
    "mysite/wsgi.py": """
        from django.core.wsgi import get_wsgi_application
        from pseudocron import PseudoCron

        application = PseudoCron(get_wsgi_application())
    """,
    "mysite/urls.py": "urlpatterns = []",
    "shop/models.py": """
        from django.db import models

        class Order(models.Model):
            state = models.CharField(max_length=20, default="new")
    """,
    "shop/tasks.py": """
        from pseudocron import task
        from shop.models import Order

        @task
        def ship(order_id: int):
            return Order.objects.filter(id=order_id).update(state="shipped")
    """,
}


class Site:
    """A Django project with the apps `shop` and `blog`."""

    def __init__(self, project):
        self.project, self.folder = project, project.folder
        project.environ["DJANGO_SETTINGS_MODULE"] = "mysite.settings"
        project.environ["PYTHONDONTWRITEBYTECODE"] = "1"  # tests rewrite a file within a second
        project.environ["PYTHONPATH"] = os.pathsep.join([str(self.folder), os.environ.get("PYTHONPATH", "")])
        for package in "mysite", "shop", "blog":
            self.write(f"{package}/__init__.py", "")
        for name, source in {**FILES, "mysite/settings.py": SETTINGS}.items():
            self.write(name, source)

    def write(self, name, source):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        self.project.write(name, source)

    def configure(self, source):
        with (self.folder / "mysite/settings.py").open("a") as file:
            file.write(textwrap.dedent(source) + "\n")

    def use_database(self, url):
        database = {
            "ENGINE": f"django.db.backends.{url.get_backend_name()}",
            "NAME": url.database,
            "USER": url.username,
            "PASSWORD": url.password or "",
            "HOST": url.host,
            "PORT": url.port,
        }
        self.configure(f"DATABASES['default'] = {database!r}")
        if url.get_backend_name() == "mysql":
            self.configure("import pymysql; pymysql.install_as_MySQLdb()")

    def run(self, *arguments, code=0):
        process = self.project.start("python", *arguments)
        assert process.wait(90) == code, process.output
        return process.output

    def manage(self, *arguments, code=0):
        return self.run("manage.py", *arguments, code=code)

    def script(self, source, code=0):
        """Run code after `django.setup()`."""
        return self.run("-c", "import django; django.setup()\n" + textwrap.dedent(source), code=code)

    def serve(self):
        return self.project.gunicorn(app="mysite.wsgi")


@pytest.fixture
def site(project):
    return Site(project)


@pytest.fixture(params=["sqlite", "postgres", "mysql"])
def database(request, site):
    """The site, on an empty database of each kind in turn."""
    if request.param == "sqlite":
        yield request.param
        return
    with new_database(request.param) as url:
        site.use_database(url)
        yield request.param


@pytest.fixture
def postgres():
    with new_database("postgres") as url:
        yield url
