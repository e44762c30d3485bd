"""How the module-level functions find their instance, and which store an instance gets."""

import gc
import logging
import sys
import weakref
from pathlib import Path
from unittest import mock

import click
import pytest
from flask import Flask, current_app, request, url_for
from werkzeug.middleware.proxy_fix import ProxyFix
from werkzeug.test import Client

from pseudocron import PseudoCron, add_task_to_queue, get_option, on, update_option
from pseudocron.model.errors import InvalidInput, NoInstance, SettingsError
from pseudocron.site import hosts


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def flask(name, **config):
    app = Flask(name, instance_path=str(Path.cwd() / name))
    app.config.update(config)
    return app


def named(name, cron=None, **config):
    """An app whose store knows the app's name."""
    app = flask(name, **config)
    cron = cron or PseudoCron()
    cron.init_app(app)
    cron.update_option("name", name)
    return app


def test_with_no_instance_the_error_says_what_to_do():
    with pytest.raises(NoInstance, match=r"PseudoCron\(app\)"):
        get_option("name")


def test_an_instance_with_no_reference_keeps_working():
    PseudoCron(store="sqlite:///jobs.db")
    gc.collect()
    update_option("name", "script")
    assert PseudoCron(store="sqlite:///jobs.db").get_option("name") == "script"


def test_an_app_with_no_reference_keeps_working():
    named("shop")
    gc.collect()
    assert get_option("name") == "shop"


def test_instances_on_one_store_are_no_reason_to_refuse():
    crons = [PseudoCron(store="sqlite:///jobs.db") for _ in range(2)]
    update_option("name", "script")
    assert crons[0].get_option("name") == "script"


@pytest.mark.parametrize("other", [{"store": "sqlite:///other.db"}, {"namespace": "other"}])
def test_instances_on_different_stores_are_refused_whenever_garbage_is_collected(other):
    PseudoCron(store="sqlite:///jobs.db")
    for _ in range(3):
        PseudoCron(**{"store": "sqlite:///jobs.db"} | other)
    gc.collect()
    with pytest.raises(NoInstance, match="different stores"):
        get_option("name")


def test_the_newest_app_under_test_is_meant_and_a_real_one_never_takes_its_place():
    apps = [named("real"), named("first", TESTING=True), named("second", TESTING=True)]
    assert get_option("name") == "second"
    apps.append(named("imported-later"))
    with pytest.raises(NoInstance):
        get_option("name")


def test_an_app_does_not_quietly_displace_a_scripts_instance():
    PseudoCron(store="sqlite:///jobs.db")
    named("shop")
    with pytest.raises(NoInstance, match="Several PseudoCron instances"):
        get_option("name")


def test_several_apps_each_use_their_own():
    shop, blog = named("shop", PSEUDOCRON_TRIGGER="off"), named("blog", PSEUDOCRON_TRIGGER="off")
    for app in shop, blog:
        app.get("/")(lambda: get_option("name"))
        assert app.test_client().get("/").text == app.name
    with pytest.raises(NoInstance, match="app_context"):
        get_option("name")
    blog.extensions["pseudocron"].owner.close()
    assert get_option("name") == "shop"
    with blog.app_context():
        assert get_option("name") == "blog"


def test_one_extension_serves_every_app_of_a_factory():
    cron = PseudoCron()
    shop, blog = named("shop", cron), named("blog", cron)
    for app in shop, blog:
        with app.app_context():
            assert get_option("name") == cron.get_option("name") == app.name
    assert get_option("name") == cron.get_option("name") == "blog"


@pytest.mark.parametrize("shared", [True, False], ids=["one-extension", "one-each"])
def test_an_app_for_each_test_starts_empty_and_leaves_nothing(shared, tmp_path):
    cron, folders, apps = PseudoCron() if shared else None, [], []
    for _ in range(3):
        app = flask("shop")
        (cron or PseudoCron()).init_app(app)
        app.testing = True
        assert get_option("seen") is None
        update_option("seen", True)
        folders.append(Path(app.extensions["pseudocron"].store.location.removeprefix("sqlite:///")).parent)
        apps.append(weakref.ref(app))
    gc.collect()
    assert [bool(one()) for one in apps] == [folder.exists() for folder in folders]
    assert [bool(one()) for one in apps] == [False, not shared, True]  # the last two may be kept
    assert not (tmp_path / "shop").exists()


def test_a_flask_app_with_no_pseudocron_uses_the_only_instance_and_never_guesses():
    apps = [named("shop")]
    with flask("admin").app_context():
        assert get_option("name") == "shop"
        apps.append(named("blog"))
        with pytest.raises(NoInstance):
            get_option("name")


def test_a_job_uses_the_instance_that_runs_it():
    crons, seen = [PseudoCron(store=f"sqlite:///{name}.db") for name in "ab"], []
    on("my_execute_task_look")(lambda args: seen.append(get_option("name")))
    with named("shop").app_context():
        for cron, name in zip(crons, "ab", strict=True):
            cron.update_option("name", name)
            cron.add_task_to_queue("look")
            cron.run_due()
    assert seen == ["a", "b"]


@pytest.mark.parametrize("wrap", [lambda app: app, ProxyFix], ids=["plain", "proxy-fix"])
def test_wrapping_wsgi_app_finds_the_flask_app(wrap, tmp_path):
    app, seen = flask("shop", PSEUDOCRON_BASE_URL="https://shop.test/de", PSEUDOCRON_TRIGGER="off"), []
    app.get("/", endpoint="home")(lambda: add_task_to_queue("look").id)
    on("my_execute_task_look")(lambda args: seen.append((current_app.name, url_for("home", _external=True))))
    app.wsgi_app = cron = PseudoCron(wrap(app.wsgi_app))
    assert app.test_client().get("/").status_code == 200
    cron.run_due()
    assert seen == [("shop", "https://shop.test/de/")]
    assert (tmp_path / "shop/pseudocron/store.db").exists()


@pytest.mark.parametrize("in_place", [True, False])
def test_the_attributes_of_the_apps_own_middleware_stay_within_reach(in_place):
    app = flask("shop", TESTING=True)
    app.get("/")(lambda: request.remote_addr)
    app.wsgi_app = own = ProxyFix(app.wsgi_app, x_for=0)
    if in_place:
        PseudoCron(app)
    else:
        app.wsgi_app = PseudoCron(own)
    assert (app.wsgi_app.x_for, app.wsgi_app.app) == (0, own.app)
    with mock.patch.object(app.wsgi_app, "x_for", 1):
        assert app.test_client().get("/", headers={"X-Forwarded-For": "visitor"}).text == "visitor"
    assert own.x_for == 0
    assert not hasattr(app.wsgi_app, "misspelt")


def test_an_instance_made_with_a_flask_app_can_be_served():
    app = flask("shop", TESTING=True)
    app.get("/")(lambda: "home")
    assert Client(PseudoCron(app)).get("/").text == "home"


def test_mistakes_in_wiring_are_named():
    with pytest.raises(InvalidInput, match="store="):
        PseudoCron("sqlite:///jobs.db")
    with pytest.raises(InvalidInput, match="already"):
        PseudoCron(named("shop"))
    with pytest.raises(NoInstance, match="wraps no app"):
        Client(PseudoCron()).get("/")


def test_use_before_init_app_is_reported(caplog):
    cron = PseudoCron()
    cron.update_option("early", True)
    cron.init_app(flask("shop"))
    assert "used before init_app" in caplog.text


def test_the_default_store_is_private_and_its_place_is_logged(tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        PseudoCron().update_option("name", "script")
    assert f"{tmp_path}/instance/pseudocron/store.db" in caplog.text
    assert (tmp_path / "instance/pseudocron").stat().st_mode & 0o777 == 0o700


def test_pythonanywhere_gets_the_file_store(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONANYWHERE_DOMAIN", "example.test")
    named("shop")
    assert get_option("name") == "shop"
    assert [path.name for path in (tmp_path / "shop/pseudocron").iterdir()] == ["files"]


@pytest.mark.parametrize("variable", ["DYNO", "K_SERVICE", "AWS_LAMBDA_FUNCTION_NAME", "VERCEL"])
def test_where_files_vanish_the_store_must_be_named(variable, monkeypatch):
    monkeypatch.setenv(variable, "1")
    cron = PseudoCron()  # a factory may still bring a store
    for use in lambda: cron.get_option("name"), lambda: cron.init_app(flask("shop")):
        with pytest.raises(SettingsError, match="'store' is required"):
            use()
    cron.init_app(flask("shop", TESTING=True))
    cron.init_app(flask("shop", PSEUDOCRON_STORE="sqlite:///chosen.db"))
    assert cron.runtime.location.endswith("shop/chosen.db")


def test_an_installed_app_must_name_its_store():
    with pytest.raises(SettingsError, match="inside the Python environment"):
        PseudoCron(Flask("shop", instance_path=f"{sys.prefix}/var/shop-instance"))


def test_a_container_without_a_volume_is_reported(monkeypatch, caplog, tmp_path):
    (tmp_path / "mounts").write_text("overlay / overlay rw 0 0\n")
    monkeypatch.setattr(hosts, "_MOUNTS", tmp_path / "mounts")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "set")
    assert PseudoCron(flask("shop")).runtime.store_choice.is_ephemeral
    assert "not on a volume" in caplog.text
    caplog.clear()
    with click.Context(click.Command("status")):
        cron = PseudoCron(Flask("shop", instance_path=str(tmp_path)))
    assert "not on a volume" not in caplog.text
    cron.add_option("used")
    assert "not on a volume" in caplog.text
