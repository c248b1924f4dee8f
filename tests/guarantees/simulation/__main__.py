"""Run many seeds of the simulation, or replay one and print all that happens in it."""

import argparse
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.guarantees.simulation.run import RARE_STATES, simulate


def attempt(seed):
    try:
        return simulate(seed).reached, ""
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return Counter(), f"Seed {seed} fails in {place.name}, line {place.lineno}: {error!r:.300}"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.guarantees.simulation", description=__doc__)
    parser.add_argument("--seeds", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--processes", type=int)
    parser.add_argument("--replay", type=int, metavar="SEED")
    args = parser.parse_args()
    if args.replay is not None:
        print(f"Digest: {simulate(args.replay, verbose=True).digest}")
        return 0
    began, reached, failures = time.monotonic(), Counter(), 0
    with ProcessPoolExecutor(args.processes) as pool:
        for states, failure in pool.map(attempt, range(args.first, args.first + args.seeds), chunksize=20):
            reached += states
            if failure:
                failures += 1
                print(failure, flush=True)
    for state in sorted({*reached, *RARE_STATES}):
        print(f"{reached[state]:>9,}  {state}")
    print(f"{failures:,} of {args.seeds:,} seeds failed, in {time.monotonic() - began:.0f} s.")
    return int(failures > 0 or not all(reached[state] for state in RARE_STATES))


if __name__ == "__main__":
    sys.exit(main())
