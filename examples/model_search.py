"""Find the best classifier for scikit-learn's handwritten digits, by cross-validation on every core.

The data is `put` once, a task fits each model to each fold, and an actor keeps the leaderboard.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from sklearn.datasets import load_digits
from sklearn.model_selection import StratifiedKFold
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC

import shoal

FOLDS = 5
MODELS = [
    *(SVC(C=c, gamma=gamma) for c in (0.1, 1, 10, 100) for gamma in (0.0001, 0.0003, 0.001, 0.003)),
    *(KNeighborsClassifier(k, weights=weights) for k in (1, 3, 5, 9) for weights in ("uniform", "distance")),
]


@shoal.remote
def fit(model: Any, digits: tuple[Any, Any], train: Any, test: Any) -> float:
    """The accuracy on one fold. Every worker reads the same copy of the images."""
    images, labels = digits
    return float(model.fit(images[train], labels[train]).score(images[test], labels[test]))


@shoal.remote
class Leaderboard:
    def __init__(self) -> None:
        self.accuracy: dict[str, float] = {}

    def record(self, name: str, *fold_scores: float) -> tuple[str, float]:
        """Gives the best model so far."""
        self.accuracy[name] = statistics.fmean(fold_scores)
        return self.ranking()[0]

    def ranking(self) -> list[tuple[str, float]]:
        return sorted(self.accuracy.items(), key=lambda entry: -entry[1])


def search(
    models: Sequence[Any],
    folds: int = FOLDS,
    on_fit: Callable[[], object] = lambda: None,
    on_leader: Callable[[str, float], object] = lambda name, accuracy: None,
) -> list[tuple[str, float]]:
    """Each model with its mean accuracy, best first. `on_fit` follows each fit, and `on_leader` each model."""
    images, labels = load_digits(return_X_y=True)
    digits = shoal.put((images, labels))
    splits = list(StratifiedKFold(folds).split(images, labels))
    leaderboard = Leaderboard.remote()  # type: ignore[attr-defined]  # mypy does not apply class decorators

    pending: list[shoal.ObjectRef[Any]] = []
    leaders = set()
    for model in models:
        scores = [fit.remote(model, digits, train, test) for train, test in splits]
        # Refs as arguments: the call runs when the scores are ready, and receives their values.
        leader = leaderboard.record.remote(repr(model), *scores)
        leaders.add(leader)
        pending += [*scores, leader]

    while pending:
        [ready], pending = shoal.wait(pending)
        if ready in leaders:
            on_leader(*shoal.get(ready))  # raises if a fit failed
        else:
            on_fit()
    return list(shoal.get(leaderboard.ranking.remote()))


def main() -> None:
    console, fits, start = Console(), len(MODELS) * FOLDS, time.perf_counter()
    with Progress(console=console) as progress:
        bar = progress.add_task(f"Fitting {len(MODELS)} models to {FOLDS} folds", total=fits)
        ranking = search(MODELS, on_fit=lambda: progress.advance(bar))

    table = Table("Rank", "Model", "Accuracy")
    for rank, (name, accuracy) in enumerate(ranking[:5], start=1):
        table.add_row(str(rank), name, f"{accuracy:.2%}")
    console.print(table)
    console.print(f"{fits} fits on {shoal.cluster_resources()['CPU']:g} CPUs in {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
