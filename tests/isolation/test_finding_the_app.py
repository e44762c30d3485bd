"""Under gunicorn, a job process finds an app that no module-level name holds."""

import pytest

from tests.isolation.sites import WEB, result
from tests.servers.sites import fetch, serve


@pytest.mark.parametrize("words", ["", "-c python:named", "hidden"])
def test_gunicorn_may_get_the_app_from_its_config_or_from_a_bare_module(project, add, words):
    project.write("factory.py", WEB)
    project.write("hidden.py", "import factory\napplication = factory.create_app().wsgi_app")
    project.write("named.py" if words else "gunicorn.conf.py", "wsgi_app = 'factory:create_app()'")
    server = serve(project, ["python", "-m", "gunicorn", "--bind", "127.0.0.1:{port}", *words.split()])
    assert fetch(server.address)[0] == 200
    assert result(add("isolated_where"))["place"] == "process"
