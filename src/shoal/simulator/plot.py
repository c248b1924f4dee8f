"""A picture of a replay: the whole cluster, then each queue's use against its guarantee. Needs matplotlib."""

import os
import warnings
from collections.abc import Iterable, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from matplotlib.typing import ColorType
from numpy.typing import NDArray

from shoal.model.text import counted
from shoal.model.units import format_duration
from shoal.simulator.report import QueueReport, Report, held
from shoal.simulator.types import Attempt, Outcome, Result

Series = NDArray[np.float64]

MAX_PANELS = 8  # the busiest queues get one each
_STEPS = 600
_LABELS = {"gpus": "GPUs", "cpus": "CPUs", "memory_gib": "GiB"}
_INK, _GREY, _RED = "#222222", "#9a9a9a", "#c62828"
_BORROWED_ALPHA = 0.4


def draw(results: Sequence[Result], report: Report, path: str | os.PathLike[str]) -> None:
    """The format follows the file's ending."""
    attempts: dict[str | None, list[Attempt]] = {}
    for result in results:
        attempts.setdefault(result.queue, []).extend(result.attempts)
    resource = report.main_resource
    leaves = [queue for queue in report.queues if queue.leaf and queue.jobs]
    busiest = sorted(leaves, key=lambda queue: -queue.used_hours[resource])[:MAX_PANELS]
    queues = [queue for queue in leaves if queue in busiest]
    # Red marks preemptions and grey the other queues, so no queue gets either.
    colours = [colormaps["tab10"](index) for index in (0, 1, 2, 4, 9, 5, 6, 8)]

    figure = Figure(figsize=(11, 3.3 + 1.55 * len(queues)), layout=ConstrainedLayoutEngine(h_pad=0.08, w_pad=0.12))
    heights = [1.6] + [1] * len(queues)
    top, *panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    chart = _Chart(report)
    below = np.zeros(_STEPS)
    for axes, queue, colour in zip(panels, queues, colours, strict=False):
        use = chart.queue(axes, queue, attempts[queue.name], colour)
        top.stairs(below + use, chart.x, baseline=below, fill=True, color=colour, linewidth=0)
        below = below + use
    title = f"Whole cluster: {report.capacity[resource]:g} {_LABELS[resource]} on {counted(report.nodes, 'node')}"
    if others := [queue for queue in leaves if queue not in busiest]:
        rest = chart.use(attempt for queue in others for attempt in attempts[queue.name])
        top.stairs(below + rest, chart.x, baseline=below, fill=True, color=_GREY, linewidth=0)
        title += f" ({counted(len(others), 'more queue')} in grey)"
    top.axhline(report.capacity[resource], color=_INK, linewidth=0.8)
    chart.frame(top, title, report.total, report.capacity[resource])
    figure.axes[-1].set_xlabel(f"{chart.unit} since the first submission")
    key = [
        Patch(color=_INK, alpha=0.75, linewidth=0, label="within guarantee"),
        Patch(color=_INK, alpha=0.75 * _BORROWED_ALPHA, linewidth=0, label="borrowed"),
        Line2D([], [], color=_INK, linestyle="--", linewidth=1, label="guarantee"),
        Line2D([], [], color=_INK, linestyle=":", linewidth=1, label="max"),
        Line2D([], [], color=_GREY, linewidth=4, label="jobs waiting"),
        Line2D([], [], color=_RED, marker="v", markersize=4, linestyle="", label="preemption"),
    ]
    figure.legend(handles=key, loc="outside lower center", ncols=len(key), frameon=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a queue named in a script that the font lacks
        figure.savefig(path, dpi=130)


class _Chart:
    """The time axis that the panels share."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._resource = report.main_resource
        span = max(report.end - report.start, 1)
        units = (("days", 86400), ("hours", 3600), ("minutes", 60))
        self.unit, self._seconds = next((unit for unit in units if span >= 3 * unit[1]), ("seconds", 1))
        self._edges = np.linspace(0, span, _STEPS + 1)
        self.x = self._edges / self._seconds

    def _mean(self, spans: Iterable[tuple[float, float, float]]) -> Series:
        """The mean level in each step, of amounts that each last from a start to an end."""
        starts, ends, amounts = np.array([(self._report.start, self._report.start, 0), *spans], dtype=float).T
        times = np.concatenate([starts, ends]) - self._report.start
        order = times.argsort()
        levels = np.concatenate([amounts, -amounts])[order].cumsum()
        area = np.concatenate([[0], (levels[:-1] * np.diff(times[order])).cumsum()])
        means: Series = np.diff(np.interp(self._edges, times[order], area)) / np.diff(self._edges)
        return means

    def use(self, attempts: Iterable[Attempt]) -> Series:
        return self._mean((a.start, a.end, held(a, self._resource)) for a in attempts if a.start is not None)

    def queue(self, axes: Axes, queue: QueueReport, attempts: Sequence[Attempt], colour: ColorType) -> Series:
        use = self.use(attempts)
        guarantee, most = queue.guarantee[self._resource], queue.max[self._resource]
        within = np.minimum(use, guarantee)
        axes.stairs(within, self.x, fill=True, color=colour, linewidth=0)
        axes.stairs(use, self.x, baseline=within, fill=True, color=colour, alpha=_BORROWED_ALPHA, linewidth=0)
        axes.axhline(guarantee, color=_INK, linestyle="--", linewidth=1)
        height = max(float(use.max()), guarantee) or 1
        # A maximum far above the use would flatten the picture.
        if most < self._report.capacity[self._resource] and most <= 2 * height:
            axes.axhline(most, color=_INK, linestyle=":", linewidth=1)
            height = max(height, most)
        self.frame(axes, queue.name, queue, height)
        waiting = self._mean((a.queued, a.queued + a.wait, 1) for a in attempts) > 1e-6
        axes.stairs(np.where(waiting, 1.2, 1.14) * height, self.x, baseline=1.14 * height, fill=True, color=_GREY)
        lost = [(a.end - self._report.start) / self._seconds for a in attempts if a.outcome is Outcome.PREEMPTED]
        axes.plot(lost, [1.08 * height] * len(lost), "v", color=_RED, markersize=4)
        return use

    def frame(self, axes: Axes, title: str, queue: QueueReport, height: float) -> None:
        axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
        facts = [counted(queue.jobs, "job")]
        if queue.wait:
            facts.append(f"wait: median {format_duration(queue.wait.median)}, p95 {format_duration(queue.wait.p95)}")
        facts.append(counted(queue.preemptions, "preemption"))
        axes.set_title("   ".join(facts), loc="right", fontsize=9, color="#555555")
        axes.set(xlim=(0, self.x[-1]), ylim=(0, 1.2 * (height or 1)), ylabel=_LABELS[self._resource])
        axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
        axes.spines[["top", "right"]].set_visible(False)
