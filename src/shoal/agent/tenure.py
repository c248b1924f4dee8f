"""What differs for the agent of a pool's node, whose machine is only borrowed."""

import signal
import time
from collections.abc import Callable

from shoal.agent.network.uplink import Uplink
from shoal.model.messages.cluster import Shutdown
from shoal.model.messages.pools import Leaving
from shoal.model.messages.services import Tenure
from shoal.model.units import format_duration
from shoal.wire.service import Life, log

DRAIN = signal.SIGUSR2


def hold(tenure: Tenure, head: Uplink, life: Life, leave: Callable[[Shutdown], None]) -> None:
    """Drain when the engine says so, and give the machine back if the head stays away."""

    def drain() -> None:
        log("The engine wants this machine back. Draining.")
        head.send(Leaving())

    async def watch() -> None:
        while not await life.pause(1):
            if not head.away:
                tenure.heard = time.monotonic()
            elif time.monotonic() > tenure.heard + tenure.head_timeout:
                leave(Shutdown(f"The head has been away for {format_duration(tenure.head_timeout)}."))

    life.on_signal(DRAIN, drain)
    life.run(watch())
