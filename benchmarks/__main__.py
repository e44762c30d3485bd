"""`make bench` runs every section. Name sections to run only those."""

import argparse
from importlib import import_module

SECTIONS = ["throughput", "drains", "fairness", "serving", "scale", "features", "dashboard", "commands"]
SECTIONS += ["typed", "django_tasks", "celery_tasks", "isolation", "workflows", "pipelines", "asgi"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=", ".join(SECTIONS))
    parser.add_argument("--rounds", type=int, default=5, help="how many runs each median is of")
    options = parser.parse_args()
    for section in options.sections or SECTIONS:
        import_module(f"benchmarks.{section}").main(options.rounds)
