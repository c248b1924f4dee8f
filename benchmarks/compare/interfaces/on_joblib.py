"""The joblib backend, beside loky."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from benchmarks.compare import measure, tasks
from benchmarks.compare.interfaces import work
from benchmarks.compare.interfaces.on_executor import Map, large_rate
from benchmarks.compare.measure import CORES, Effort


@contextmanager
def session(system: str) -> Iterator[Map]:
    from joblib import Parallel, delayed, parallel_config

    def map(function: Callable[[Any], Any], values: Iterable[Any]) -> Any:
        return Parallel(n_jobs=CORES)(delayed(function)(value) for value in values)

    with ExitStack() as stack:
        if system == "shoal":
            import shoal
            from shoal.integrations.joblib import register

            stack.enter_context(shoal.init(num_cpus=CORES))
            register()
        stack.enter_context(parallel_config(backend=system))
        yield map


def joblib_few(map: Map, effort: Effort) -> float:
    return measure.rate(effort, lambda: map(tasks.echo, range(10)), 10, gives=list(range(10)))


def joblib_many(map: Map, effort: Effort) -> float:
    return measure.batch_rate(effort, lambda batch: map(tasks.echo, batch))


def joblib_shared(map: Map, effort: Effort) -> float:
    arrays = [work.large_array(1)] * 4 * work.LARGE_CALLS * effort.scale
    return measure.rate(effort, lambda: map(work.total, arrays), len(arrays), gives=[len(each) for each in arrays])


def joblib_large(map: Map, effort: Effort) -> float:
    return large_rate(effort, map)
