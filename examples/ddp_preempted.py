"""Runs `ddp_train.py` as a gang on two nodes, once in peace and once preempted by another queue, with the same result.

python examples/ddp_preempted.py
"""

import sys
import tempfile
from pathlib import Path

import shoal

HERE = Path(__file__).parent


def train(jobs: shoal.JobClient, checkpoint: Path, *, disturbed: bool) -> str:
    """Shows the job's output, and gives its digest of the weights."""
    command = [sys.executable, str(HERE / "ddp_train.py"), str(checkpoint), *(["--pause-at=70"] if disturbed else [])]
    job = jobs.submit(command, queue="kernels", nodes=2, env={"GLOO_SOCKET_IFNAME": "lo"})
    output, rival = "", None
    for piece in jobs.logs(job, follow=True, rank=0):
        text = piece.data.decode(errors="replace")
        print(text, end="", flush=True)
        output += text
        if rival is None and "paused" in output:
            # The gang holds both nodes, and half of that is borrowed from the queue that now wants it.
            rival = jobs.submit(["true"], queue="forests")
    report = jobs.wait(job)
    for attempt in jobs.show(job).attempts:
        nodes = " and ".join(rank.node for rank in attempt.ranks)
        print(f"attempt {attempt.number} on {nodes}: {attempt.reason or 'It finished.'}")
    if report.status:
        sys.exit(f"The job failed: {report.reason}\n{jobs.output(job)}")
    return output.split("weights: ")[1].split()[0]


def main() -> int:
    with shoal.testing.Cluster(HERE / "two_teams.toml") as cluster, tempfile.TemporaryDirectory() as folder:
        cluster.add_node(num_cpus=1)
        cluster.add_node(num_cpus=1)
        with shoal.JobClient(cluster.address) as jobs:
            print("In peace:")
            expected = train(jobs, Path(folder, "peace.pt"), disturbed=False)
            print("\nPreempted:")
            found = train(jobs, Path(folder, "preempted.pt"), disturbed=True)
    print("\nThe weights are the same, bit for bit." if found == expected else "\nThe weights differ.")
    return int(found != expected)


if __name__ == "__main__":
    sys.exit(main())
