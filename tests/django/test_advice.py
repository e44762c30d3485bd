def test_advice_names_the_projects_own_command(site):
    output = site.script("""
        from django.core.management import call_command

        call_command("cron", "pause", "shop.tasks.ship")
        call_command("cron", "doctor")
    """)
    assert "use `manage.py cron resume`" in output
    assert "`pseudocron " not in output
