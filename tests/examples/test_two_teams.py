"""The demo of two teams, run as `make demo | cat` would, and its view."""

import io
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from rich.console import Console

from examples.two_teams_view import Scene, Team, show


def test_one_team_borrows_the_other_gets_its_share_and_both_searches_finish(pytestconfig, tmp_path):
    picture = tmp_path / "demo.svg"
    command = [sys.executable, "-m", "examples.two_teams", "--cpus=2", "--models=6", f"--svg={picture}"]
    demo = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)

    assert (demo.returncode, demo.stderr) == (0, "")
    assert re.search(r"(?s)kernels borrows the idle half, and holds 2 CPUs.*forests has its share", demo.stdout)
    assert "\x1b" not in demo.stdout
    assert re.search(r"kernels: 30/30 fits, best 9\d\.\d\d% by SVC\(", demo.stdout)
    assert re.search(r"forests: 5/5 fits, best 9\d\.\d\d% by ExtraTreesClassifier\(", demo.stdout)

    svg = picture.read_text()
    assert "forests" in "".join(ElementTree.fromstring(svg).itertext())
    assert re.findall(r"https?://[^\"' )]*", svg) == ["http://www.w3.org/2000/svg"]


@pytest.mark.parametrize("width", [60, 80, 200])
def test_the_live_view_fits_the_terminal_and_draws_who_held_what(width):
    first, second = Team("kernels", 2, arrived=0, total=90, fits=30, best="[bold]" * 40), Team("forests", 2, total=9)
    scene = Scene(4, [first, second])
    scene.record(0, {"kernels": 4, "forests": 0})
    second.arrived = 4.8
    scene.record(5, {"kernels": 2, "forests": 2})
    scene.record(10, {"kernels": 2, "forests": 2})
    console = Console(file=io.StringIO(), width=width, force_interactive=True, force_terminal=True, color_system=None)

    show(scene, [], console)

    frame = re.sub(r"\x1b\[[?0-9]*[a-zA-Z]", "", console.file.getvalue().rpartition("\x1b[2K")[2])
    lines = frame.splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= width
    chart = [line for line in lines if "█" in line]
    top, bottom = chart[0], chart[-1]
    assert re.search("█+▒+$", top) and abs(top.count("█") - top.count("▒")) <= 1
    assert bottom.count("█") == top.count("█") + top.count("▒")
    assert "30/90 fits" in frame and "[bold]" in frame
    assert "forests has its share after 200 ms" in frame
