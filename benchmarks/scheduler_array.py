"""What the scheduler costs for each element of a job array on one small node, with a pass after each release."""

import time
from collections import deque

from shoal.head.work.rooms import Rooms
from shoal.model.config import from_dict
from shoal.model.nodes import NodeSpec
from shoal.model.resources import Resources
from shoal.scheduler import Grant, Request, Scheduler

ELEMENTS = 10_000
AT_ONCE = 4


def measure(*, throttled: bool) -> float:
    """CPU seconds. What limits the array is its own count if it is throttled, and otherwise the node."""
    scheduler = Scheduler(from_dict({"queue": [{"name": "a", "guarantee": "25%"}, {"name": "b", "guarantee": "75%"}]}))
    scheduler.add_node(NodeSpec("n", Resources.of(cpus=AT_ONCE * (1 + throttled))), 0)
    scheduler.add_application("job", "ann", (), "a", 0, 0)
    rooms = Rooms(scheduler)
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


if __name__ == "__main__":
    for name, throttled in (("Limited by the node", False), (f"Limited to {AT_ONCE} at once", True)):
        print(f"{name}: {min(measure(throttled=throttled) for _ in range(3)) * 1e6:.1f} us an element")
