"""Logistic regression with a parameter server: workers send gradients as they have them, and nobody waits for the rest.

python examples/parameter_server.py
"""

import numpy as np
from numpy.typing import NDArray

import shoal

Array = NDArray[np.float64]

FEATURES = 20


def make_data(seed: int, rows: int = 2000) -> tuple[Array, Array]:
    """Points, and on which side of a fixed plane each lies."""
    points = np.random.default_rng(seed).normal(size=(rows, FEATURES))
    return points, (points @ np.linspace(-1, 1, FEATURES) > 0).astype(np.float64)


class ParameterServer:
    def __init__(self, learning_rate: float) -> None:
        self.learning_rate = learning_rate
        self.weights = np.zeros(FEATURES)

    def pull(self) -> Array:
        return self.weights

    def push(self, gradient: Array) -> Array:
        self.weights -= self.learning_rate * gradient
        return self.weights


@shoal.remote
def work(server: shoal.ActorHandle, shard: int, steps: int) -> None:
    """Each worker keeps its own part of the data, and gets the newest weights in return for each gradient."""
    points, labels = make_data(shard)
    batches = np.random.default_rng(shard).integers(len(points), size=(steps, 64))
    weights = shoal.get(server.pull.remote())
    for batch in batches:
        errors = 1 / (1 + np.exp(-points[batch] @ weights)) - labels[batch]
        weights = shoal.get(server.push.remote(errors @ points[batch] / len(batch)))


def main(workers: int = 2, steps: int = 300) -> None:
    server = shoal.remote(ParameterServer).remote(learning_rate=0.5)
    shoal.get([work.remote(server, shard, steps) for shard in range(workers)])
    points, labels = make_data(seed=workers)  # which no worker has seen
    accuracy = np.mean((points @ shoal.get(server.pull.remote()) > 0) == labels)
    print(f"accuracy after {workers * steps} updates: {accuracy:.1%}")


if __name__ == "__main__":
    main()
