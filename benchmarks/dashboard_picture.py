"""Takes the picture in the README, of a test cluster whose GPUs are declared and whose jobs only sleep.

    python -m benchmarks.dashboard_picture docs/dashboard.png

It takes three minutes, so that the charts have a past. It needs Chromium and Pillow.
"""

import contextlib
import io
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.browsing import Server, chromium
from shoal import JobClient
from shoal.testing import Cluster

CONFIG = """
[scheduler]
preempt_grace = "1s"

[[queue]]
name = "vision"
guarantee = "40%"
max = "75%"

[[queue]]
name = "speech"
guarantee = "30%"
max = "60%"

[[queue]]
name = "robotics"
guarantee = "20%"
max = "50%"

[[queue]]
name = "teaching"
guarantee = "10%"
max = "25%"
"""
# The second at which it is submitted, its queue and name, its GPUs, and how many copies run for how long.
WORK = [
    (0, "vision", "detector", 4, 2, 900),
    (0, "speech", "whisper", 2, 2, 900),
    (0, "teaching", "lab-3", 1, 3, 50),
    (15, "vision", "segment", 2, 3, 900),
    (15, "robotics", "grasp", 1, 3, 80),
    (35, "vision", "ablation", 2, 8, 900),
    (70, "speech", "vocoder", 4, 1, 900),
    (110, "robotics", "policy", 2, 3, 900),
    (125, "teaching", "notebook", 0.5, 3, 900),
    (140, "speech", "align", 1, 2, 900),
]
LENGTH = 175


@contextlib.contextmanager
def lab() -> Iterator[Cluster]:
    with tempfile.NamedTemporaryFile("w", suffix=".toml") as config:
        config.write(CONFIG)
        config.flush()
        with Cluster(config.name) as cluster:
            for index, count in enumerate([8, 8, 8, 8, 4, 4]):
                sockets = [{"type": "CPU", "numa_node": numa} for numa in (0, 1)]
                cards = [
                    {"model": "A100", "memory": "80GiB", "numa_node": 2 * place // count, "links": [place ^ 1]}
                    for place in range(count)
                ]
                cluster.add_node(name=f"gpu-{index + 1:02}", num_cpus=8 * count, memory=2**39, devices=sockets + cards)
            try:
                yield cluster
            finally:
                with JobClient(cluster.address) as jobs:
                    for job in jobs.jobs():
                        jobs.cancel(job.id, grace=0)


def play(jobs: JobClient, speed: float = 1) -> None:
    began = time.monotonic()
    for second, queue, name, gpus, copies, length in WORK:
        time.sleep(max(0, began + second / speed - time.monotonic()))
        for _ in range(copies):
            jobs.submit(["sleep", str(length)], name=name, queue=queue, num_gpus=gpus, num_cpus=6 * gpus, memory="16G")
    time.sleep(max(0, began + LENGTH / speed - time.monotonic()))


def main(target: Path) -> None:
    from PIL import Image

    with lab() as cluster, JobClient(cluster.address) as jobs:
        play(jobs)
        with Server("dashboard", "--address", cluster.address) as server, chromium() as browser:
            page = browser.new_page(viewport={"width": 1280, "height": 780}, device_scale_factor=1.5)
            page.goto(server.link())
            page.wait_for_selector(".chart")
            picture = Image.open(io.BytesIO(page.screenshot(full_page=True))).convert("RGB")
    picture.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=1, dither=Image.Dither.NONE).save(target, optimize=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
