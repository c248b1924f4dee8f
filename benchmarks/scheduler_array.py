"""What the scheduler costs on one small node, with a pass after each event: for an element of a job array, and for a
placement group of one bundle.
"""

import time
from collections import deque

from shoal.head.work.rooms import Rooms
from shoal.model.config import from_dict
from shoal.model.nodes import NodeSpec
from shoal.model.placement import Strategy
from shoal.model.resources import Resources
from shoal.scheduler import Grant, Request, Scheduler

ELEMENTS = 10_000
AT_ONCE = 4


def one_node(cpus: int) -> Rooms:
    scheduler = Scheduler(from_dict({"queue": [{"name": "a", "guarantee": "25%"}, {"name": "b", "guarantee": "75%"}]}))
    scheduler.add_node(NodeSpec("n", Resources.of(cpus=cpus)), 0)
    scheduler.add_application("job", "ann", (), "a", 0, 0)
    return Rooms(scheduler)


def element(*, throttled: bool) -> float:
    """CPU seconds. What limits the array is its own count if it is throttled, and otherwise the node."""
    rooms = one_node(AT_ONCE * (1 + throttled))
    rooms.submit(Request(0, "job", Resources.of(cpus=1)), None, AT_ONCE if throttled else 2 * ELEMENTS, 0, False)
    running: deque[int] = deque()
    start = time.process_time()
    for done in range(ELEMENTS):
        now = done / 1000
        running.extend(action.lease.id for action in rooms.schedule(now) if isinstance(action, Grant))
        rooms.next_deadline()
        rooms.release(running.popleft(), now)
        rooms.set_count(0, 1 if throttled else 2 * ELEMENTS - done, now)
    return (time.process_time() - start) / ELEMENTS


def group() -> float:
    rooms, gang = one_node(AT_ONCE), ([Resources.of(cpus=1)], Strategy.PACK)
    start = time.process_time()
    for done in range(ELEMENTS):
        rooms.submit_gang(Request(done, "job"), gang, done, False)
        [grant] = rooms.schedule(done)
        assert isinstance(grant, Grant)
        rooms.next_deadline()
        rooms.withdraw(done)
        rooms.release(grant.lease.id, done + 0.5)
        rooms.schedule(done + 0.5)
        rooms.next_deadline()
    return (time.process_time() - start) / ELEMENTS


if __name__ == "__main__":
    for name, throttled in (("Limited by the node", False), (f"Limited to {AT_ONCE} at once", True)):
        print(f"{name}: {min(element(throttled=throttled) for _ in range(3)) * 1e6:.1f} us an element")
    print(f"A group of one bundle, made and removed: {min(group() for _ in range(3)) * 1e6:.1f} us")
