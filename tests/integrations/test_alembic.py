"""Migrations that Alembic generates leave the store's table alone."""

import tomllib
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.autogenerate import produce_migrations, render_python_code
from alembic.migration import MigrationContext
from flask import Flask
from flask_sqlalchemy import SQLAlchemy

from pseudocron import PseudoCron
from tests.support.stores import throwaway

DRIVERS = {"sqlite": "sqlite", "postgres": "postgresql+psycopg", "mysql": "mysql+pymysql"}


@pytest.fixture(params=DRIVERS)
def site(request, tmp_path):
    """An app whose database holds a store with one option, and a table of its own with a like name."""
    with throwaway(request.param, tmp_path) as address:
        app = Flask(__name__)
        app.config["SQLALCHEMY_DATABASE_URI"] = sa.make_url(address.url).set(drivername=DRIVERS[address.kind])
        db, cron = SQLAlchemy(app), PseudoCron(app, **address.settings)
        cron.update_option("kept", True)
        old = sa.Table(f"{address.namespace}_old_records", sa.MetaData(), sa.Column("key", sa.Integer))
        with app.app_context():
            old.create(db.engine)
            yield db, cron, address.namespace
            old.drop(db.engine, checkfirst=True)
            db.engine.dispose()
        cron.close()


@pytest.mark.parametrize("reflected", [False, True])
def test_only_the_apps_own_table_is_dropped(site, reflected):
    db, _, namespace = site
    if reflected:
        db.metadata.reflect(db.engine, only=[f"{namespace}_records"])
    # The server's database is shared with other tests.
    ours = {"include_name": lambda name, kind, _: kind != "table" or name.startswith(namespace)}
    with db.engine.connect() as connection:
        script = produce_migrations(MigrationContext.configure(connection, opts=ours), db.metadata)
    up, down = render_python_code(script.upgrade_ops), render_python_code(script.downgrade_ops)
    assert f"drop_table('{namespace}_old_records')" in up
    assert f"{namespace}_records" not in up + down


def test_drop_all_leaves_the_store(site):
    db, cron, _ = site
    db.drop_all()
    assert cron.get_option("kept") is True


def test_flask_db_migrate(project):
    project.write(
        "app.py",
        """
        from flask import Flask
        from flask_migrate import Migrate
        from flask_sqlalchemy import SQLAlchemy
        from pseudocron import PseudoCron

        app = Flask(__name__)
        url = app.config["SQLALCHEMY_DATABASE_URI"] = "sqlite:///site.db"
        db = SQLAlchemy(app)
        db.Table("users", db.Column("id", db.Integer))
        Migrate(app, db)
        PseudoCron(app, store=url, namespace="my-shop").update_option("kept", True)
        """,
    )
    for command in "init", "migrate":
        process = project.start("python", "-m", "flask", "db", command)
        assert process.wait(60) == 0, process.output
    (script,) = project.folder.glob("migrations/versions/*.py")
    assert "create_table('users'" in script.read_text()
    assert "my-shop" not in script.read_text()
    assert "Leaving pseudocron's table 'my-shop_records'" in process.output


def test_plain_alembic_needs_no_import_of_the_app(sqlite_address, project):
    PseudoCron(**sqlite_address.settings).update_option("kept", True)
    # The entry point as pyproject.toml declares it, since an editable install may be older.
    declared = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    ((name, module),) = declared["entry-points"]["alembic.plugins"].items()
    (project.folder / "pseudocron-0.dist-info").mkdir()
    project.write("pseudocron-0.dist-info/METADATA", "Name: pseudocron\nVersion: 0\n")
    project.write("pseudocron-0.dist-info/entry_points.txt", f"[alembic.plugins]\n{name} = {module}\n")
    output = project.python(f"""
        import sqlalchemy as sa
        from alembic.autogenerate import compare_metadata
        from alembic.migration import MigrationContext

        with sa.create_engine({sqlite_address.url!r}).connect() as connection:
            print("RESULT", compare_metadata(MigrationContext.configure(connection), sa.MetaData()))
    """)
    assert "RESULT []" in output
