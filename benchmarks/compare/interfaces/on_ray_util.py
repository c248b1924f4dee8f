"""`ActorPool`, `Queue` and tensors, beside Ray's."""

import os
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any

from benchmarks.compare import measure, on_ray_api, tasks
from benchmarks.compare.interfaces import work
from benchmarks.compare.interfaces.on_executor import large_rate
from benchmarks.compare.measure import CORES, Effort
from benchmarks.compare.on_ray_api import _OPTIONS, remote


def session(system: str) -> AbstractContextManager[Any]:
    # Faster than Ray's default, though a reader that writes to such a tensor changes it for all.
    os.environ["RAY_ENABLE_ZERO_COPY_TORCH_TENSORS"] = "1"
    return on_ray_api.session(system)


def _actor_pool(api: Any, cls: type) -> Any:
    return api.util.ActorPool([remote(api, cls).remote() for _ in range(CORES)])


def actor_pool_small(api: Any, effort: Effort) -> float:
    pool = _actor_pool(api, tasks.Echo)
    return measure.batch_rate(effort, lambda batch: pool.map(lambda actor, number: actor.echo.remote(number), batch))


def actor_pool_large(api: Any, effort: Effort) -> float:
    pool = _actor_pool(api, work.Doubler)
    return large_rate(effort, lambda _, arrays: pool.map(lambda actor, array: actor.doubled.remote(array), arrays))


def _queue_rate(api: Any, effort: Effort, item: Any) -> float:
    queue = import_module(f"{api.__name__}.util.queue").Queue(actor_options=_OPTIONS[api.__name__])
    return measure.rate(effort, lambda: queue.put(item) or len(queue.get()), gives=len(item))


def queue_small(api: Any, effort: Effort) -> float:
    return _queue_rate(api, effort, "item")


def queue_large(api: Any, effort: Effort) -> float:
    return effort.scale * _queue_rate(api, effort, work.large_array(effort.scale))


def _tensor_rate(api: Any, effort: Effort, size: int) -> float:
    import torch

    torch.set_num_threads(1)
    tensor, doubled = torch.ones(size, dtype=torch.float64), remote(api, work.doubled)
    return measure.rate(effort, lambda: work.total(api.get(doubled.remote(tensor))), gives=2 * size)


def tensor_small(api: Any, effort: Effort) -> float:
    return _tensor_rate(api, effort, 100)


def tensor_large(api: Any, effort: Effort) -> float:
    return effort.scale * _tensor_rate(api, effort, effort.scale * work.LARGE_BYTES // 8)
