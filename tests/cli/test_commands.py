import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from shoal.cli import main
from shoal.model.config import load

EXAMPLES = Path(__file__).parents[2] / "examples/simulate"
SIMULATE = "simulate --nodes nodes.csv --jobs jobs.csv --config queues.toml"


@pytest.fixture
def shoal(tmp_path, monkeypatch, capsys):
    """Runs the command among copies of the examples. Gives its status or error message, its output and its notes."""
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SHOAL_DEBUG", raising=False)

    def run(arguments):
        monkeypatch.setattr(sys, "argv", ["shoal", *arguments.split()])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capsys.readouterr()

    return run


def test_starting_imports_nothing_heavy():
    heavy = "{'rich', 'numpy', 'matplotlib', 'tomlkit', 'shoal.scheduler', 'shoal.simulator', 'shoal.runtime'}"
    code = f"import sys, shoal.cli; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_an_error_is_one_line_and_a_status(tmp_path):
    command = [sys.executable, "-m", "shoal", "config", "check", "absent.toml"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr == "Error: Cannot read absent.toml: No such file or directory.\n"


def test_check_shows_the_tree(shoal):
    status, out, _ = shoal("config check queues.toml")
    assert status == 0
    assert "  interactive 25% priority 1" in "\n".join(
        line[:2] + " ".join(line[2:].split()) for line in out.split("\n")
    )


def test_check_gives_amounts_for_a_list_of_nodes(shoal):
    _, out, _ = shoal("config check queues.toml --nodes nodes.csv --json")
    students = json.loads(out)["queues"][-1]["capacity"][""]
    assert (students["guarantee"], students["max"]["gpus"]) == ({"cpus": 32, "memory": 256 * 2**30, "gpus": 4}, 16)


def test_import_keeps_the_toml_apart_from_its_remarks(shoal):
    status, out, err = shoal("config import capacity-scheduler.xml")
    assert status == shoal("config import capacity-scheduler.xml --out new.toml")[0] == 0
    assert Path("new.toml").read_text() == out
    assert load("new.toml").leaf("research").user_limit_factor == 1.5
    assert "1 key not carried over:\n  yarn.scheduler.capacity.maximum-am-resource-percent" in err


def test_simulate_reports_and_writes_its_files(shoal):
    status, out, err = shoal(f"{SIMULATE} --out schedule.csv --plot use.svg")
    assert (status, err) == (0, "")
    assert out.startswith("22 jobs on 5 nodes")
    assert "notebook-cho" in out  # it outlasts its queue's max_run_time
    assert Path("schedule.csv").read_text().count("asr-pretrain") >= 2
    assert "vision.training" in Path("use.svg").read_text()


def test_simulate_gives_the_same_json_every_time(shoal):
    _, out, _ = shoal(f"{SIMULATE} --json")
    assert out == shoal(f"{SIMULATE} --json")[1]
    report = json.loads(out)
    assert sum(queue["jobs"] for queue in report["queues"] if queue["leaf"]) == report["total"]["jobs"] == 22


def test_simulate_reads_standard_workload_format(shoal):
    _, out, err = shoal("simulate --nodes nodes.csv --jobs log.swf --json")
    assert json.loads(out)["total"]["outcomes"] == {"completed": 5}
    assert "left out 1 line" in err


def test_names_stay_text_in_the_terminal_and_an_idle_cluster_is_drawn(shoal):
    Path("jobs.csv").write_text("name,submit,duration,cpus,memory,gpus\n[red]\x1b[2J,0,1,1,0,99\n")
    status, out, _ = shoal("simulate --nodes nodes.csv --jobs jobs.csv --plot use.png")
    assert status == 0
    assert r"[red]\x1b[2J" in out
    assert Path("use.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--out jobs.csv", "would overwrite"),
        ("--out nowhere/s.csv", "its folder does not exist"),
        ("--plot use.txt", "End its name with .png"),
        ("--config jobs.csv", "not valid TOML"),
    ],
)
def test_simulate_refuses_before_it_runs(shoal, options, message):
    error, out, _ = shoal(f"{SIMULATE} {options}")
    assert message in error
    assert out == ""
