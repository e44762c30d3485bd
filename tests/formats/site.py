"""A format's shop, on a restored store."""

import json
import sys
from functools import cached_property
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import pytest

from tests.data import reading

FORMAT_1, FORMAT_2 = (Path(reading.__file__).with_name(f"format{number}") for number in (1, 2))

# For rules that do not depend on how a store kept its records.
on_sqlite = pytest.mark.parametrize("address", ["sqlite"], indirect=True)


def load_shop(folder):
    spec = spec_from_file_location("shop", folder / "shop.py")
    shop = sys.modules["shop"] = module_from_spec(spec)
    spec.loader.exec_module(shop)
    return shop


class Site:
    def __init__(self, folder, address):
        self.shop = load_shop(folder)
        self.cron = self.shop.connect(address.url, address.namespace)
        self.saved = json.loads((folder / "reading.json").read_text())
        self.token = self.saved["stores"][address.kind]["token"]
        self.totals = self.saved["totals"] | self.saved["stores"][address.kind]["totals"]

    @cached_property
    def ids(self):
        return reading.ids(self.cron)

    def __getitem__(self, label):
        return self.cron.get_job(self.ids[label])

    def states(self, *labels):
        return [self[label].state for label in labels]

    def run_at(self, seconds):
        """Run what is due this long after the last write, and return the work that was done, sorted."""
        assert self.ids  # read before new jobs take the labels of saved ones
        self.shop.clock.set(self.shop.FROZEN_AT + seconds)
        self.shop.calls.clear()
        self.cron.run_due()
        return sorted(self.shop.calls)
