"""In random programs, no item gets another's result, and no finished step runs again."""

import asyncio
import logging
import os
from collections import Counter
from dataclasses import dataclass
from functools import partial
from itertools import count
from random import Random

from pseudocron import Retry, current_job

ITEMS = "abcde"
PROGRAMS = int(os.environ.get("STEP_PROGRAMS", 25))  # more, for a longer search


@dataclass
class Item:
    name: str


class Program:
    """Loops over items, each with a name for its steps, and a way to call them and to treat their errors."""

    def __init__(self, flow, seed):
        self.flow, self.random = flow, Random(seed)
        ways = ["argument", "dataclass", "lambda", "nested", *([] if flow.is_sync else ["gathered"])]
        choose = self.random.choice
        self.loops = [
            (f"loop {n}", choose(ways), choose(["escape", "fall back", "try again"]), choose([0, 0, 0.3]))
            for n in range(self.random.randint(1, 3))
        ]
        # To try a step again repeats the steps inside it, as it should.
        self.loops = [loop for loop in self.loops if loop[1:3] != ("nested", "try again")]
        self.items = self.random.sample(ITEMS, self.random.randint(1, 4))
        self.items_change = self.random.random() < 0.5
        self.naps = {(name, item) for name, *_, odds in self.loops for item in ITEMS if self.chance(odds)}
        self.receipts = count()
        self.finished = Counter()
        self.seen = {}  # what each step gave the job first, where a caught failure is None
        self.faults = []

    def chance(self, odds):
        return self.random.random() < odds

    def work(self, name, item):
        if self.chance(0.25):
            raise OSError(name, item)
        self.finished[name, item] += 1
        return [name, item, next(self.receipts)]

    async def work_async(self, name, item):
        for _ in range(ITEMS.index(item) * 7 % 5):
            await asyncio.sleep(0)
        return self.work(name, item)

    async def step(self, name, way, item):
        if way == "dataclass":
            return await self.flow.step(name, lambda one: self.work(name, one.name), Item(item))
        if way == "lambda":
            return await self.flow.step(name, lambda: self.work(name, item))
        if way == "nested":
            return await self.flow.step(name, partial(self.nested, name), item)
        return await self.flow.step(name, self.work_async if way == "gathered" else self.work, name, item)

    def nested(self, name, item):
        self.check(f"in {name}", item, current_job().step(f"in {name}", self.work, f"in {name}", item))
        return self.work(name, item)

    def check(self, name, item, result):
        if result[:2] != [name, item] or self.seen.setdefault((name, item), result) != result:
            self.faults.append(f"{name} of {item} gave {result}")

    async def serve(self, name, way, on_error, item):
        for _ in range(2 if on_error == "try again" else 1):
            try:
                return self.check(name, item, await self.step(name, way, item))
            except OSError as error:
                if error.args[1] != item:
                    self.faults.append(f"{name} of {item} raised {error!r}")
                if on_error == "escape":
                    raise
        self.seen.setdefault((name, item), None)
        fallback = f"else {name} {item}"
        return self.check(fallback, item, await self.step(fallback, "lambda", item))

    async def run(self):
        if self.items_change:
            self.items = self.random.sample(self.items, len(self.items))[self.chance(0.3) :]
            self.items += [one for one in ITEMS if one not in self.items and self.chance(0.1)]
        for name, way, on_error, _ in self.loops:
            if way == "gathered":
                serving = [self.serve(name, way, on_error, item) for item in self.items]
                for error in filter(None, await asyncio.gather(*serving, return_exceptions=True)):
                    raise error
                continue
            for item in self.items:
                await self.serve(name, way, on_error, item)
                if (name, item) in self.naps:
                    await self.flow.sleep(f"{name} {item}")
        if self.chance(0.3):
            # This error comes from no step, so those that failed may now succeed.
            self.seen = {key: result for key, result in self.seen.items() if result}
            raise self.random.choice([RuntimeError(), Retry(after=0)])


def test_each_item_gets_its_own_result_once(flow, caplog):
    caplog.set_level(logging.CRITICAL, "pseudocron")
    programs = [Program(flow, seed) for seed in range(PROGRAMS)]

    async def run():
        await programs[current_job().meta["seed"]].run()

    handler = flow.declare(run, max_attempts=200)
    jobs = [handler.using(meta={"seed": seed}).enqueue() for seed in range(PROGRAMS)]
    while flow.jobs.enqueued():
        flow.resume(jobs[0], 60)
    for seed, (program, job) in enumerate(zip(programs, jobs, strict=True)):
        assert (program.faults, set(program.finished.values()) - {1}) == ([], set()), seed
        assert job.refresh().state == "done" or (job.state == "review" and program.items_change), seed
    assert sum(job.state == "done" for job in jobs) > PROGRAMS / 2
