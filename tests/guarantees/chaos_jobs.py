"""The jobs of the chaos run. Each writes down when it begins and ends, so the head's account can be checked."""

import itertools
import random
import threading
from collections import Counter

import shoal
from shoal.exceptions import ClusterError, GetTimeoutError
from tests.guarantees.chaos_work import HANG_S

_SCRIPT = """
echo "$SHOAL_JOB_ID ${RANK:-0}" >> "$0/begun"
if [ -n "$CUDA_VISIBLE_DEVICES" ]; then
    exec 9> "$0/card-$(readlink /proc/self/ns/net)-$CUDA_VISIBLE_DEVICES"
    flock -n 9 || echo "A card was held twice, by job $SHOAL_JOB_ID on $SHOAL_NODE" >> "$0/faults"
    echo "$SHOAL_JOB_ID" >> "$0/cards"
fi
sleep "$1"
echo "$SHOAL_JOB_ID ${RANK:-0}" >> "$0/ended"
exit "$2"
"""
_KINDS = {}, {"array": "0-3%2"}, {"nodes": 2}, {"num_gpus": 1}, {"num_gpus": 1, "nodes": 2}


class Submitter(threading.Thread):
    def __init__(self, board, address, seed):
        super().__init__(daemon=True)
        self._board, self._address, self._random = board, address, random.Random(seed)
        self.done = threading.Event()
        self._asked = {}  # by name: the exit code and retries
        self._acknowledged = {}  # ids, by name

    def run(self):
        for name in map("job-{}".format, itertools.count()):
            choose = self._random.choice
            code, retries = self._asked[name] = choose((0, 0, 0, 3)), choose((0, 2))
            command = ["sh", "-c", _SCRIPT, self._board.folder, choose(("0", "0.5", "2", "5")), str(code)]
            try:
                with shoal.JobClient(self._address) as jobs:
                    options = {"name": name, "num_cpus": 0.25, "retries": retries, **choose(_KINDS)}
                    self._acknowledged[name] = jobs.submit(command, **options)
            except ClusterError:
                pass  # there may be such a job or none, but not two
            except Exception as error:
                self._board.post("faults", f"A submission raised {error!r}")
            if self.done.wait(1.0):
                return

    def judge(self):
        """Once the cluster has healed. Gives the count of each outcome, and posts what is wrong."""
        with shoal.JobClient(self._address) as jobs:
            found = list(jobs.jobs(()))
            for job in found:
                try:
                    jobs.wait(job.id, HANG_S)
                except GetTimeoutError:
                    self._board.post("faults", f"Job {job.id} hung: {jobs.why(job.id)}")
                    return Counter()
            ids = {job.name: job.id for job in found}
            if len(ids) != len(found) or not self._acknowledged.items() <= ids.items():
                self._board.post("faults", "A job was lost, or was submitted twice.")
            parts = [(job.name, each) for job in found for each in (jobs.elements(job.id) if job.elements else [job])]
            begun, ended = Counter(self._board.read("begun")), Counter(self._board.read("ended"))
            return Counter(self._judge(jobs.show(job.id), *self._asked[name], begun, ended) for name, job in parts)

    def _judge(self, job, code, retries, begun, ended):
        ranks = [f"{job.id} {rank}" for rank in range(job.num_nodes)]
        story = f"{job.state}, after {[(attempt.cause, attempt.reason) for attempt in job.attempts]}"
        if (runs := max(begun[rank] for rank in ranks)) > retries + 1:
            self._board.post("faults", f"Job {job.id} ran {runs} times, with {retries} retries: {story}")
        if job.state == "succeeded":
            right, outcome = code == 0 and all(ended[rank] for rank in ranks), "right"
        elif job.exit_code == code != 0:
            right, outcome = any(ended[rank] for rank in ranks), "right"
        else:
            struck = job.attempts[-1].cause in ("node lost", "crashed") or "keeper died" in job.reason
            right, outcome = struck and len(job.attempts) > retries, "allowed error"
        if not right:
            self._board.post("faults", f"Job {job.id}, which should exit with {code}, is {story}")
        return f"jobs: {outcome}"
