from pseudocron import task


def test_schedules_are_listed_by_key_and_by_their_own_pause(cli):
    digest = task(name="digest")(lambda: None)
    for key in "Ada", "Bob":
        digest.schedule(60, key=key)
    cli("pause", "digest")
    cli("schedule", "pause", "digest:Bob")
    assert [one["name"] for one in cli.json("schedule", "list", "--search", "ADA")] == ["digest:Ada"]
    assert [one["name"] for one in cli.json("schedule", "list", "--paused")] == ["digest:Bob"]
