"""Which applications are accepted, and which of those may run yet."""

from collections import Counter
from collections.abc import Collection, Iterator
from itertools import count

from shoal.model.config import Config
from shoal.model.errors import AdmissionError
from shoal.scheduler.records import App


class Admission:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.apps: dict[str, App] = {}
        self.admitted: Counter[str] = Counter()  # by queue, each with its subtree
        self._running: Counter[str | tuple[str, str]] = Counter()  # the same, and by leaf and user
        self._held_back: dict[App, None] = {}
        self._arrivals = count()

    def add(self, id: str, user: str, groups: Collection[str], queue: str | None, priority: int) -> App:
        if id in self.apps:
            raise AdmissionError(f"There is already an application {id!r}.")
        leaf = self.config.queue_for(queue, user, groups)
        limits = [("The cluster", len(self.apps), self.config.scheduler.max_applications)]
        limits += [(f"Queue {q.name!r}", self.admitted[q.name], q.max_applications) for q in self.config.path(leaf)]
        for who, present, most in limits:
            if most is not None and present >= most:
                raise AdmissionError(f"{who} has {present} applications and allows {most}. Try again when one ends.")
        app = self.apps[id] = App(id, user, leaf.name, priority, next(self._arrivals))
        self.admitted.update(self._queues(app))
        if not self._start(app):
            self._held_back[app] = None
        return app

    def remove(self, app: App) -> None:
        del self.apps[app.id]
        self.admitted.subtract(self._queues(app))
        self._held_back.pop(app, None)
        if app.running:
            self._running.subtract([*self._queues(app), (app.queue, app.user)])

    def start_others(self) -> Iterator[App]:
        """Let held-back applications run as far as the limits now allow."""
        for app in sorted(self._held_back, key=lambda app: -app.priority):
            if self._start(app):
                del self._held_back[app]
                yield app

    def obstacle(self, app: App) -> str:
        """Why the application may not start running, if it may not."""
        leaf = self.config.by_name[app.queue]
        for queue in self.config.path(leaf):
            running, most = self._running[queue.name], queue.max_running_applications
            if most is not None and running >= most:
                return f"Queue {queue.name!r} runs {running} applications and allows {most} at once."
        running, most = self._running[app.queue, app.user], leaf.max_running_applications_per_user
        if most is not None and running >= most:
            return f"{app.user!r} runs {running} applications in queue {app.queue!r}, which allows {most} at once."
        return ""

    def _start(self, app: App) -> bool:
        app.running = not self.obstacle(app)
        if app.running:
            self._running.update([*self._queues(app), (app.queue, app.user)])
        return app.running

    def _queues(self, app: App) -> list[str]:
        return [queue.name for queue in self.config.path(self.config.by_name[app.queue])]
