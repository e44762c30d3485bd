import re
from pathlib import Path

import pseudocron
from pseudocron.cli import main


def test_advice_names_the_projects_own_command(site):
    output = site.script("""
        from django.core.management import call_command

        call_command("cron", "pause", "shop.tasks.ship")
        call_command("cron", "doctor")

        from pseudocron.context import current_runtime
        from pseudocron.dashboard.app import create_app

        print(create_app(current_runtime()).test_client().get("/_pseudocron/").text)
    """)
    assert "use `manage.py cron resume`" in output
    assert "<pre>manage.py cron dashboard-link" in output
    assert "`pseudocron " not in output


def test_no_message_spells_the_command_out():
    literal = re.compile(rf"[`>]pseudocron ({'|'.join(main.list_commands(None))})\b")
    package = Path(pseudocron.__file__).parent
    files = [*package.rglob("*.py"), *package.rglob("*.html")]
    assert [path.name for path in files if literal.search(path.read_text())] == []
