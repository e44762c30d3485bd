"""Prometheus metrics. All come from the store, so any worker gives the same answer."""

from collections import defaultdict
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from pseudocron.jobs.search import count_jobs
from pseudocron.model import lanes
from pseudocron.model.record import SECOND
from pseudocron.monitor.reading import Reading, by_task
from pseudocron.runner import stats
from pseudocron.runtime import Runtime
from pseudocron.site.registry import registry

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
COUNT_LIMIT = 1_000_000


def render(runtime: Runtime) -> bytes:
    collectors = CollectorRegistry()
    collectors.register(_Figures(runtime))
    return generate_latest(collectors)


class _Figures(Collector):
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def collect(self) -> Iterator[Metric]:
        yield from _queues(Reading(self._runtime, every_key=True))
        yield from _attempts(by_task(stats.totals(self._runtime)))


def _queues(reading: Reading) -> Iterator[Metric]:
    runtime = reading.runtime
    jobs = GaugeMetricFamily("pseudocron_jobs", "Jobs in each state.", labels=["state"])
    for state in "waiting", "running", "failed", "review":
        jobs.add_metric([state], count_jobs(runtime, state, limit=COUNT_LIMIT))
    yield jobs

    # An empty queue still has a series, so that graphs and alerts see 0 and not a gap.
    known = {"default", *(handler.policy.queue for handler in list(registry.handlers.values()))}
    queues = defaultdict[str, list[str]](list, {queue: [] for queue in known})
    for lane in [*reading.snapshot.waiting, *reading.blocked]:
        if not lane.startswith((*lanes.SCHEDULED, *lanes.TURNS)):
            queues[lanes.waiting(lane).queue].append(lane)
    waited = dict.fromkeys(queues, 0)
    for one in reading.waiting_lanes:
        waited[one.queue] = max(waited.get(one.queue, 0), one.waited)
    depth = GaugeMetricFamily("pseudocron_queue_depth", "Waiting jobs, due or not.", labels=["queue"])
    age = GaugeMetricFamily(
        "pseudocron_oldest_due_age_seconds",
        "How long the oldest due job has waited, unless a pause or a limit holds it.",
        labels=["queue"],
    )
    for queue in sorted(waited):
        depth.add_metric([queue], runtime.store.count(queues[queue], COUNT_LIMIT))
        age.add_metric([queue], waited[queue] / SECOND)
    yield from (depth, age)
    yield GaugeMetricFamily("pseudocron_runners", "Live runners.", len(reading.runners))


def _attempts(totals: dict[str, stats.Totals]) -> Iterator[Metric]:
    outcomes = CounterMetricFamily("pseudocron_attempts", "Attempts that ended.", labels=["hook", "outcome"])
    duration = HistogramMetricFamily("pseudocron_duration_seconds", "How long attempts ran.", labels=["hook"])
    lateness = HistogramMetricFamily("pseudocron_lateness_seconds", "From due to started.", labels=["hook"])
    bounds = [*(str(float(bound)) for bound in stats.BOUNDS), "+Inf"]
    for hook, one in sorted(totals.items()):
        # Without a 0 before it, rate() would miss a hook's first error.
        for outcome, number in ({"done": 0, "error": 0} | one.outcomes).items():
            outcomes.add_metric([hook, outcome], number)
        for family, histogram in (duration, one.duration), (lateness, one.lateness):
            family.add_metric([hook], list(zip(bounds, histogram.counts, strict=True)), histogram.total)
    yield from (outcomes, duration, lateness)
