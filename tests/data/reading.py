"""What the public API and the command line say about a store, as JSON values."""

import hashlib
import json
import re

from click.testing import CliRunner

from pseudocron.cli import main

JOB = (
    *("name", "hook", "args", "queue", "priority", "unique", "state", "attempts", "max_attempts"),
    *("result", "error", "created_at", "run_at", "started_at", "finished_at", "steps"),
)
ATTEMPT = ("number", "outcome", "started_at", "ended_at", "error", "traceback")
TOTALS = ("pseudocron_attempts_total", "pseudocron_duration_seconds", "pseudocron_lateness_seconds")


def command(*words):
    result = CliRunner().invoke(main, ["--app", "shop:app", *words], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def listing(noun, fields):
    rows = json.loads(command(noun, "list", "--format", "json", "--fields", fields))
    return sorted(rows, key=json.dumps)


def _shown(value):
    """With its types, and as a digest if it is long."""
    text = repr(value)
    return text if len(text) < 2000 else f"sha256:{hashlib.sha256(text.encode()).hexdigest()}"


def _fields(source, names):
    return {name: _shown(getattr(source, name)) for name in names}


def _label(job):
    args = job.args
    if isinstance(args, dict):
        return args.get("label", job.name)
    return args[0] if args else job.name


def ids(cron):
    """By label, since each store has its own ids. Where jobs share a label, the newest has it as it is."""
    found = {}
    for job in sorted(cron.find_jobs(limit=1000), key=lambda job: job.id, reverse=True):
        label = _label(job)
        while label in found:
            label = f"earlier {label}"
        found[label] = job.id
    return found


def with_labels(value, ids):
    """The value with a label in place of each job id."""
    labels = {job_id: label for label, job_id in ids.items()}
    text = re.sub(r"\b[0-9a-f]{24}\b", lambda id: f"<{labels.get(id[0], 'deleted')}>", json.dumps(value))
    return json.loads(text)


def _job(job, since_format_2):
    found = {
        **_fields(job, JOB),
        "progress": job.progress and list(job.progress),
        "blocked_by": [parent.id for parent in job.blocked_by],
        "history": [_fields(attempt, ATTEMPT) for attempt in job.history],
    }
    if since_format_2:
        found |= _fields(job, ("meta", "retries", "waiting_for"))
        found["parents"] = len(job.parents)
        found["logs"] = [[line.attempt, line.level, line.logger, line.message] for line in job.logs]
        found["decisions"] = json.loads(command("task", "show", job.id, "--format", "json"))["decisions"]
    return found


def jobs(cron, since_format_2=False):
    found = ids(cron)
    return with_labels({label: _job(cron.get_job(id), since_format_2) for label, id in found.items()}, found)


def events(cron):
    return with_labels(listing("event", "name,hook,args,time,schedule,last_id,last_state"), ids(cron))


def totals(app, token):
    response = app.test_client().get("/_pseudocron/metrics", headers={"Authorization": f"Bearer {token}"})
    assert response.status_code == 200
    lines = (line.rpartition(" ") for line in response.text.splitlines() if line.startswith(TOTALS))
    return {name: float(value) for name, _, value in lines if "_bucket" not in name}


def take_durations(totals):
    """Remove and return the totals that were measured, and so differ from one store to the next."""
    return {name: totals.pop(name) for name in list(totals) if "duration_seconds_sum" in name}


def as_text(reading):
    """JSON with one line for each store, job, event and total."""

    def lines(part):
        if isinstance(part, list):
            return "[\n" + ",\n".join(map(json.dumps, part)) + "\n]"
        pairs = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in sorted(part.items()))
        return "{\n" + ",\n".join(pairs) + "\n}"

    return "{\n" + ",\n".join(f'"{name}": {lines(part)}' for name, part in reading.items()) + "\n}\n"
