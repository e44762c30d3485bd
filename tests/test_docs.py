import re
from dataclasses import fields
from pathlib import Path

import pytest

import pseudocron
from pseudocron.site.settings import Settings
from tests.support.waiting import wait_for

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return "\n\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(project, page):
    code = examples(page)
    (project.folder / "example.py").write_text(code)
    process = project.start("python", *(["-m", "pytest"] if "def test_" in code else []), "example.py")
    assert process.wait(90) == 0, process.output


def test_the_readme_example_sends_its_mail(project):
    project.write("web.py", examples(ROOT / "README.md"))
    server = project.gunicorn()
    assert server.request("/signup", b"") == (200, "welcome")
    wait_for(lambda: "sending mail to ada@example.com" in server.output)


def test_the_wsgi_quickstart_greets(project):
    page = (ROOT / "docs/flask.md").read_text()
    project.write("wsgi.py", re.search(r"^```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE)[1])
    server = project.gunicorn(app="wsgi")
    assert server.request("/")[0] == 200
    wait_for(lambda: "Hello, Ada" in server.output)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_every_public_name_setting_and_page_is_listed():
    for page, names in (
        ("docs/reference.md", pseudocron.__all__),
        ("docs/reference.md", [field.name for field in fields(Settings)]),
        ("README.md", [page.name for page in PAGES[1:]]),
    ):
        text = (ROOT / page).read_text()
        assert [name for name in names if not re.search(rf"\b{name}\b", text)] == []
