"""What a type checker makes of a user's program."""

import pseudocron

# With `strict`, an ignore that silences nothing is an error. So each one marks a mistake that is caught.
PROGRAM = """
from typing import Any, Literal, assert_type
from pseudocron import get_jobb  # type: ignore[attr-defined]

assert_type(add_task_to_queue("mail", priority=1), Job[Any])
add_task_to_queue("mail", priority="high")  # type: ignore[arg-type]
PseudoCron().get_jobb  # type: ignore[attr-defined]

PseudoCron(threads=8, trigger="thread", store=None)
PseudoCron(thread=8)  # type: ignore[call-arg]
PseudoCron(threads="many")  # type: ignore[arg-type]
PseudoCron(trigger="threads")  # type: ignore[arg-type]

@task
def count(text: str) -> int:
    return len(text)

@task(queue="slow")
async def fetch(url: str) -> bytes:
    return b""

job = count.enqueue("word")
assert_type(job, Job[int])
assert_type(job.wait().result, int | None)
assert_type(count.using(delay=5).enqueue_many([{"text": "word"}]), list[Job[int]])
assert_type(fetch.enqueue("url"), Job[bytes])
count.enqueue(1)  # type: ignore[arg-type]

assert_type(job.state, Literal["waiting", "running", "done", "failed", "review", "cancelled"])
finished = job.state == "finished"  # type: ignore[comparison-overlap]

async def main() -> None:
    assert_type(await aadd_task_to_queue("mail"), Job[Any])
    assert_type(await count.aenqueue("word"), Job[int])
    await apause(3)  # type: ignore[arg-type]
"""


def test_mypy_sees_every_name_and_signature(project, pytestconfig):
    project.write("mypy.ini", f"[mypy]\nstrict = true\nmypy_path = {pseudocron.__path__[0]}/..\n")
    names = ", ".join(pseudocron.__all__)
    (project.folder / "program.py").write_text(f"from pseudocron import {names}\n{PROGRAM}")
    cache = pytestconfig.cache.mkdir("mypy")  # so that only the first run checks the package's dependencies
    run = project.start("python", "-m", "mypy", "--follow-imports=silent", "--cache-dir", cache, "program.py")
    assert run.wait(110) == 0, run.output
