import os
import re
import subprocess
import sys

# A third of each rank's life would go on searching torch's modules for cycles, as they load and as it exits.
NO_COLLECTING = """
import atexit, gc, sys
if any(word.endswith("ddp_train.py") for word in sys.orig_argv):
    gc.disable()
    atexit.register(gc.freeze)
"""


def test_a_gang_that_is_preempted_resumes_to_the_same_weights(pytestconfig, tmp_path, monkeypatch):
    """The demonstration submits examples/ddp_train.py."""
    (tmp_path / "sitecustomize.py").write_text(NO_COLLECTING)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # torch leaves a folder there
    command = [sys.executable, "examples/ddp_preempted.py"]
    demo = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)

    assert demo.returncode == 0, demo.stdout + demo.stderr
    peace, preempted = demo.stdout.split("Preempted:")
    assert "resumed" not in peace and "attempt 2" not in peace
    assert re.search(r"(?s)saved step 70,.*resumed after step 70\n.*saved step 150,", preempted)
    assert re.search(r"attempt 1 on node-\d and node-\d: .*preempted", preempted)
    first, second = re.findall(r"weights: (\w+)", demo.stdout)
    assert first == second
    losses = [float(loss) for loss in re.findall(r"loss of (.*)", peace)]
    assert losses[-1] < 1  # guessing 0 would give 3.5
