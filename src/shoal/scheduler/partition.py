"""One partition: its nodes, its shapes and its tree of shares. Partitions share no room and no guarantees."""

from shoal.model.config import ROOT, Amounts, Config, Queue
from shoal.scheduler.amounts import resources_of
from shoal.scheduler.pool import Pool
from shoal.scheduler.records import App, Claim, Entry, Tenancy
from shoal.scheduler.shapes import Catalogue
from shoal.scheduler.shares import QueueShare, Scale, Seat


class Partition:
    def __init__(self, name: str, config: Config) -> None:
        self.name = name
        self.pool = Pool()
        self.root = QueueShare(None, Scale(), Queue(ROOT))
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
        self.queues = self._tree(config, self.pool.capacity, self.queues)
        # The limits as they would be with every node back, by which a request is judged possible.
        self.queues_in_full = self.queues
        if self.pool.present != self.pool.everyone:
            root = QueueShare(None, Scale(), Queue(ROOT))
            self.queues_in_full = self._tree(config, self.pool.full_capacity, {ROOT: root})

    def _tree(self, config: Config, capacity: Amounts, before: dict[str, QueueShare]) -> dict[str, QueueShare]:
        limits, root = config.resolve(resources_of(capacity), self.name), before[ROOT]
        root.capacity.set(limits[ROOT].max)
        root.configure(Queue(ROOT, use_priority=config.scheduler.use_priority), limits[ROOT], self.name, 0, False)
        queues = {ROOT: root}
        for index, queue in enumerate(config.queues):
            share = before.get(queue.name) or QueueShare(queues[queue.parent], root.capacity, queue)
            share.configure(queue, limits[queue.name], self.name, index, not config.children(queue.name))
            queues[queue.name] = share
        return queues

    def add_seat(self, app: App) -> Seat:
        return app.seats.setdefault(self, Seat(self.queues[app.queue], app))
