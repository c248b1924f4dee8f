"""Two teams share one machine, each with a cross-validated model search of its own.

    python -m examples.two_teams

The first is alone and borrows every CPU. The second arrives and gets its guarantee, as the first one's workers yield
between two fits. Each team is a separate program that runs `model_search.search`.
"""

import argparse
import multiprocessing
import random
import signal
import sys
import time
from collections.abc import Generator
from contextlib import closing
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from rich.console import Console

import shoal
from examples.two_teams_view import Scene, Team, save_svg, show

CONFIG = Path(__file__).with_suffix(".toml")
MODELS_PER_CPU = 18
TICK_S = 0.05


def candidates(team: str, count: int) -> list[Any]:
    """Models drawn at random, the same each time."""
    draw = random.Random(0)
    if team == "kernels":
        from sklearn.svm import SVC

        def between(low: float, high: float) -> float:
            return float(f"{10 ** draw.uniform(low, high):.2g}")

        return [SVC(C=between(-1, 2), gamma=between(-4, -2.5)) for _ in range(count)]

    from sklearn.ensemble import ExtraTreesClassifier

    return [
        ExtraTreesClassifier(draw.randint(20, 60), max_features=draw.randint(2, 24), random_state=0)
        for _ in range(max(1, count // 4))  # a smaller search, so that the first team outlasts it
    ]


def team_program(name: str, count: int, pipe: Connection) -> None:
    """Wait for the cluster's address, then search in the team's queue. Progress goes back as changes to a `Team`."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the demo ends its teams itself
    from examples.model_search import FOLDS, search

    models = candidates(name, count)
    fits = iter(range(1, FOLDS * len(models) + 1))
    pipe.send({"total": FOLDS * len(models)})
    with shoal.init(pipe.recv(), queue=name, logging_level="warning"):
        search(
            models,
            on_fit=lambda: pipe.send({"fits": next(fits)}),
            on_leader=lambda model, accuracy: pipe.send({"best": model, "accuracy": accuracy}),
        )
    pipe.send({"finished": True})


class Program:
    """A team's program, as the demo sees it."""

    def __init__(self, team: Team, count: int) -> None:
        spawn = multiprocessing.get_context("spawn")
        self.team = team
        self._pipe, theirs = spawn.Pipe()
        self._process = spawn.Process(target=team_program, args=(team.name, count, theirs), daemon=True)
        self._process.start()
        theirs.close()

    def arrive(self, address: str, now: float) -> None:
        self.team.arrived = now
        self._pipe.send(address)

    def listen(self) -> None:
        try:
            while not self.team.finished and self._pipe.poll():
                vars(self.team).update(self._pipe.recv())
        except (EOFError, ConnectionError):
            sys.exit(f"The program of team {self.team.name} ended before its search did.")

    def end(self) -> None:
        self._process.kill()
        self._process.join()


def play(scene: Scene, address: str, count: int) -> Generator[None, None, None]:
    """Run both searches, and yield whenever the scene is up to date."""
    first, second = programs = [Program(team, count) for team in scene.teams]
    try:
        while not (first.team.total and second.team.total):
            yield
            time.sleep(TICK_S)
            for program in programs:
                program.listen()

        start = time.monotonic()
        first.arrive(address, 0)
        while not (first.team.finished and second.team.finished):
            time.sleep(TICK_S)
            for program in programs:
                program.listen()
            scene.record(time.monotonic() - start, {queue.name: queue.used.get("CPU", 0) for queue in shoal.queues()})
            if second.team.arrived is None and first.team.fits >= first.team.total / 5:
                second.arrive(address, time.monotonic() - start)
            yield
    finally:
        for program in programs:
            program.end()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cpus", type=int, help="to share (default: the machine's, and at least 2)")
    parser.add_argument("--models", type=int, help=f"for the first team to try (default: {MODELS_PER_CPU} a CPU)")
    parser.add_argument("--svg", type=Path, help="save the last frame as a picture")
    args = parser.parse_args()
    if (args.cpus is not None and args.cpus < 2) or (args.models is not None and args.models < 1):
        parser.error("--cpus must be 2 or more, and --models 1 or more")
    if args.svg and not args.svg.parent.is_dir():
        parser.error(f"there is no folder {args.svg.parent} for the picture")

    context = shoal.init(num_cpus=args.cpus, config=CONFIG, queue="kernels", logging_level="warning")
    if shoal.cluster_resources()["CPU"] < 2:  # one CPU cannot be split between two tasks
        shoal.shutdown()
        context = shoal.init(num_cpus=2, config=CONFIG, queue="kernels", logging_level="warning")
    with context:
        cpus = shoal.cluster_resources()["CPU"]
        scene = Scene(cpus, [Team(queue.name, queue.guarantee["CPU"]) for queue in shoal.queues()])
        with closing(play(scene, context.address, args.models or round(MODELS_PER_CPU * cpus))) as updates:
            show(scene, updates, Console())
    if args.svg:
        save_svg(scene, args.svg)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
