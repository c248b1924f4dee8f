"""A small framework on the lease API: run one command for each value, and run it again if its room is taken away.

    python examples/sweep.py 0.1 0.01 0.001 -- python train.py --lr {}

Each run begins in an opportunistic lease, on idle room. A run that loses that room asks for a guaranteed lease.
"""

import argparse
import sys
from collections.abc import Sequence

import shoal
from shoal import ExitStatus, LeaseRequest

INTERRUPTED = (ExitStatus.DISPLACED, ExitStatus.PREEMPTED, ExitStatus.RELEASED)


def sweep(app: shoal.Application, commands: Sequence[Sequence[str]], *, num_gpus: float = 0) -> list[int]:
    """The exit status of each command. A request's id is the place of its command in the list."""
    statuses: dict[int, int] = {}
    for run in range(len(commands)):
        app.add_request(LeaseRequest(num_gpus=num_gpus, request_id=run, opportunistic=True))
    while len(statuses) < len(commands):
        news = app.allocate(len(statuses) / len(commands), wait=10)
        for lease in news.leases:
            app.remove_request(lease.request)
            try:
                app.launch(lease, commands[lease.request.request_id], title=f"run {lease.request.request_id}")
            except shoal.exceptions.LeaseError:
                app.release(lease)  # it has ended already, and an allocation will say how
        for ended in news.ended:
            run = ended.lease.request.request_id
            if ended.status in INTERRUPTED:
                app.add_request(LeaseRequest(num_gpus=num_gpus, request_id=run))
            else:
                statuses[run] = ended.status
    return [statuses[run] for run in range(len(commands))]


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(usage="%(prog)s [options] VALUE... -- COMMAND...", description=__doc__)
    parser.add_argument("values", nargs="+", help="each takes the place of {} in the command")
    parser.add_argument("--gpus", type=float, default=0, help="for each run")
    parser.add_argument("--queue")
    split = argv.index("--") if "--" in argv else len(argv)
    options, command = parser.parse_args(argv[:split]), argv[split + 1 :]
    if not command:
        parser.error("give the command after --")

    commands = [[word.replace("{}", value) for word in command] for value in options.values]
    with shoal.Application("sweep", queue=options.queue) as app:
        statuses = sweep(app, commands, num_gpus=options.gpus)
        app.unregister("failed" if any(statuses) else "succeeded")
    for value, status in zip(options.values, statuses, strict=True):
        print(f"{value}: {f'failed with status {status}' if status else 'succeeded'}")
    return int(any(statuses))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
