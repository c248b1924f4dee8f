"""The programs of the chaos run. The work judges itself, and writes what it finds on a board."""

import fcntl
import os
import random
import sys
import time
import traceback
import zlib

import shoal
from shoal.exceptions import ActorError, ClusterError, GetTimeoutError, ObjectLostError, WorkerCrashedError
from shoal.util.placement_group import placement_group, remove_placement_group
from shoal.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from tests.runtime.support import Board

HANG_S = 120
_cards = {}  # this process's, which stay locked until it exits


def note(folder, topic, text):
    with open(f"{folder}/{topic}", "a") as file:
        file.write(f"{text}\n")


def hold_card(folder):
    path = f"{folder}/card-{os.readlink('/proc/self/ns/net')}-{os.environ['CUDA_VISIBLE_DEVICES']}"
    if path not in _cards:
        _cards[path] = os.open(path, os.O_CREAT | os.O_WRONLY)
        try:
            fcntl.flock(_cards[path], fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            note(folder, "faults", f"A card was held twice: {path}")
        note(folder, "cards", path)


def block(seed):
    return random.Random(seed).randbytes(1000) * 300


task = shoal.remote(max_retries=-1, num_cpus=0.5)
spread = shoal.remote(max_retries=-1, num_cpus=0.5, scheduling_strategy="SPREAD")


@task
def square(number):
    time.sleep(0.02)
    return number * number


@spread
def total(start, stop):
    if stop - start <= 4:
        return sum(shoal.get([square.remote(number) for number in range(start, stop)]))
    middle = (start + stop) // 2
    return sum(shoal.get([total.remote(start, middle), total.remote(middle, stop)]))


@spread
def make(seed):
    return block(seed)


@spread
def join(first, second):
    return second + first


@spread
def checksum(refs):
    return zlib.crc32(b"".join(shoal.get(refs)))


@spread
def items(seed):
    for number in range(3):
        time.sleep(0.05)
        yield block(seed + number)


@spread
def delegate(seed):
    return [make.remote(seed), shoal.put(block(seed + 1))]


@shoal.remote(max_retries=0, num_cpus=0.5, scheduling_strategy="SPREAD")
def once(folder, name):
    note(folder, "once", name)
    time.sleep(0.1)
    return name


@shoal.remote(max_retries=-1, num_cpus=0, num_gpus=1)
def on_card(folder, number):
    hold_card(folder)
    time.sleep(0.1)
    return -number


@shoal.remote(max_restarts=-1, num_cpus=0, scheduling_strategy="SPREAD")
class Ledger:
    """Its state is the numbers that this life has been given."""

    def __init__(self, folder, name=None):
        self._folder, self._name, self._life, self._numbers = folder, name, os.urandom(8), []
        if shoal.get_gpu_ids():
            hold_card(folder)

    def add(self, number):
        if self._name:
            note(self._folder, "once", f"{self._name}-{number}")
        self._numbers.append(number)
        return self._life, len(self._numbers), self._numbers[-2:]


class Program:
    def __init__(self, folder, seed):
        self._folder, self._random, self._name = folder, random.Random(seed), os.urandom(4).hex()
        self._careful = Ledger.remote(folder, self._name)
        self._persistent = Ledger.options(max_task_retries=-1, num_gpus=1).remote(folder)
        self._lives = {}  # the count that each last gave
        self._kept = []  # large values from earlier rounds, whose nodes have since had time to be lost
        self._number = 0

    def _get(self, kind, ref, *allowed):
        """None for an error that this kind of work is allowed."""
        try:
            value = shoal.get(ref, timeout=HANG_S)
        except allowed:
            note(self._folder, "outcomes", f"{kind}: allowed error")
            return None
        except GetTimeoutError:
            raise AssertionError(f"{kind} hung.") from None
        note(self._folder, "outcomes", f"{kind}: right")
        return value

    def _expect(self, kind, ref, expected, *allowed):
        assert self._get(kind, ref, *allowed) in (None, expected), f"{kind} gave a wrong result."

    def round(self):
        folder, seed = self._folder, self._random.randrange(10**6)
        numbers = range(self._number, self._number + 5)
        self._number += 5
        tree, card = total.remote(seed, seed + 8), on_card.remote(folder, seed + 1)
        joined, inner = join.remote(make.remote(seed), make.remote(seed + 1)), delegate.remote(seed)
        group, stream = placement_group([{"CPU": 0.5}] * 2, strategy="SPREAD"), items.remote(seed)
        inside = total.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, 1)).remote(seed, seed + 1)
        singles = {name: once.remote(folder, name) for name in (f"{self._name}-task-{seed}-{n}" for n in numbers[:2])}
        calls = [(number, self._careful.add.remote(number), ActorError) for number in numbers]
        calls += [(number, self._persistent.add.remote(number)) for number in numbers]

        self._expect("nested tasks", tree, sum(number**2 for number in range(seed, seed + 8)))
        self._expect("GPU tasks", card, -seed - 1)
        self._expect("tasks in placement groups", inside, seed**2)
        remove_placement_group(group)
        for number, ref in zip(range(3), stream, strict=True):
            self._expect("generators' items", ref, block(seed + number))
        for name, ref in singles.items():
            self._expect("tasks with no retry", ref, name, WorkerCrashedError)
        for number, ref, *allowed in calls:
            if reply := self._get("actor calls", ref, *allowed):
                life, count, last = reply
                assert last[-1] == number and count > self._lives.get(life, 0), "An actor lost its state."
                assert not allowed or last == sorted(set(last)), "An actor's calls came out of order."
                self._lives[life] = count
        self._kept.append((seed, joined, inner))
        if len(self._kept) > 4:
            seed, joined, inner = self._kept.pop(0)
            first, second = block(seed), block(seed + 1)
            self._expect("large values", checksum.remote([joined]), zlib.crc32(second + first))
            self._expect("large values", joined, second + first)
            # What a task has put, or has asked for, can be lost with its node.
            for ref, expected in zip(self._get("large values", inner), (first, second), strict=True):
                self._expect("values of tasks' own", ref, expected, ObjectLostError, WorkerCrashedError)


def main(folder, address, seed):
    """Until the board is closed. It begins again whenever its node's life ends."""
    board, seeds = Board(folder), random.Random(seed)
    while not board.read("closed"):
        try:
            with shoal.init(address, logging_level="error"):
                program = Program(folder, seeds.random())
                while not board.read("closed"):
                    program.round()
                    time.sleep(0.3)
                program.round()
        except Exception as error:
            if not (isinstance(error, ClusterError) and _is_of_own_node(str(error))):
                note(folder, "faults", " | ".join(traceback.format_exc().splitlines()))
            time.sleep(0.3)


def _is_of_own_node(text):
    return any(part in text for part in ("to begin again", "No cluster answers", "closed the connection"))


if __name__ == "__main__":
    from tests.guarantees import chaos_work  # so that workers share its globals

    chaos_work.main(*sys.argv[1:])
