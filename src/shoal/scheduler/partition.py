"""One partition: its nodes, its shapes and its tree of shares. Partitions share no room and no guarantees."""

from shoal.model.config import ROOT, Config, Queue
from shoal.scheduler.amounts import resources_of
from shoal.scheduler.pool import Pool
from shoal.scheduler.records import App, Claim, Entry, Tenancy
from shoal.scheduler.shapes import Catalogue
from shoal.scheduler.shares import QueueShare, Scale, Seat


class Partition:
    def __init__(self, name: str, config: Config) -> None:
        self.name = name
        self.pool = Pool()
        self._capacity = Scale()
        self.root = QueueShare(None, self._capacity, Queue(ROOT))
        self.queues = {ROOT: self.root}
        self.waiting: dict[Entry, None] = {}
        self.reservations: dict[Claim, None] = {}
        # Live leases, oldest first: those of tasks, and the others by `Tenancy.fragility`.
        self.tasks: dict[Tenancy, None] = {}
        self.others: tuple[dict[Tenancy, None], ...] = ({}, {}, {}, {})
        self.configure(config)

    def configure(self, config: Config) -> None:
        """Take up a new configuration or a change of nodes. Nothing may be waiting."""
        self.shared = bool(self.name) and not config.is_exclusive(self.name)
        self.shapes = Catalogue(self.pool, config.scheduler.min_allocation)
        limits = config.resolve(resources_of(self.pool.capacity), self.name)
        self._capacity.set(limits[ROOT].max)
        self.root.configure(Queue(ROOT, use_priority=config.scheduler.use_priority), limits[ROOT], self.name, 0, False)
        before, self.queues = self.queues, {ROOT: self.root}
        for index, queue in enumerate(config.queues):
            share = before.get(queue.name) or QueueShare(self.queues[queue.parent], self._capacity, queue)
            share.configure(queue, limits[queue.name], self.name, index, not config.children(queue.name))
            self.queues[queue.name] = share

    def add_seat(self, app: App) -> Seat:
        return app.seats.setdefault(self, Seat(self.queues[app.queue], app))
