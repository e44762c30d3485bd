"""The first page: is it working, and if not, why."""

from collections.abc import Callable
from datetime import datetime
from typing import NamedTuple

from flask import render_template, request

from pseudocron.admin import limits, operations
from pseudocron.admin.operations import Point, series
from pseudocron.dashboard import layout
from pseudocron.monitor import health
from pseudocron.monitor.display import duration_words
from pseudocron.monitor.reading import Reading
from pseudocron.runtime import Runtime

_MOST_LIMITS = 10


class Window(NamedTuple):
    words: str
    seconds: int
    points: int
    period: str


WINDOWS = {
    "hour": Window("1 hour", 3600, 60, "minute"),
    "day": Window("24 hours", 86_400, 48, "half hour"),
    "week": Window("7 days", 7 * 86_400, 56, "3 hours"),
}


class Bar(NamedTuple):
    height: float  # out of 100
    at: datetime
    words: str


class Chart(NamedTuple):
    title: str
    tone: str
    figure: str
    caption: str
    scale: str  # what the top line stands for; empty if there is nothing to draw
    bars: list[Bar]


def _bars(points: list[Point], values: list[float], words: Callable[[float], str]) -> list[Bar]:
    peak = max(values)
    return [
        # The smallest value stays visible beside the largest.
        Bar(value and round(max(100 * value / peak, 2), 1), point.at, words(value))
        for point, value in zip(points, values, strict=True)
    ]


def _charts(runtime: Runtime, window: Window) -> list[Chart]:
    points = series(runtime, window.seconds, window.points)

    def counted(title: str, tone: str, caption: str, values: list[float]) -> Chart:
        scale = f"Peak {max(values):,} per {window.period}" if any(values) else ""
        return Chart(title, tone, f"{sum(values):,}", caption, scale, _bars(points, values, "{:,}".format))

    late = [point.mean_lateness for point in points]
    return [
        counted("Throughput", "done", "done", [point.done for point in points]),
        counted("Failures", "failed", "failed attempts", [point.failed for point in points]),
        Chart(
            "Lateness",
            "info",
            duration_words(max(point.max_lateness for point in points)),
            "at worst",
            f"Mean wait once due, peak {duration_words(max(late))}" if any(late) else "",
            _bars(points, late, lambda mean: f"{duration_words(mean)} on average"),
        ),
    ]


def show(runtime: Runtime) -> str:
    window = WINDOWS.get(request.args.get("span", ""), WINDOWS["hour"])
    found = limits.list_limits(Reading(runtime))
    return render_template(
        "overview.html",
        counts=operations.counts(runtime, layout.COUNT_CAP),
        health=health.check(runtime),
        windows=WINDOWS,
        window=window,
        charts=_charts(runtime, window),
        limits=found[:_MOST_LIMITS],
        more_limits=len(found[_MOST_LIMITS:]),
        runners=operations.runners(runtime),
        pauses=operations.paused(runtime),
    )
