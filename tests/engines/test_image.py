"""The Dockerfile's steps, without Docker: an empty virtual environment stands for the base image."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import yaml

from shoal.model import config

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def steps(word):
    lines = (DEPLOY / "Dockerfile").read_text().splitlines()
    return [line.removeprefix(f"{word} ") for line in lines if line.startswith(f"{word} ")]


def test_what_the_image_copies_installs_with_no_compiler_and_runs(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "base"], check=True)
    environ = {
        "PATH": f"{tmp_path}/base/bin:{os.defpath}",
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": f"{sys.prefix}/wheels",
    }

    def moved(text):
        return text.replace("/source", f"{tmp_path}/source")

    for step in steps("COPY"):
        *sources, target = shlex.split(moved(step))
        os.makedirs(target)
        for source in sources:
            assert f"!{source}" in (DEPLOY / "Dockerfile.dockerignore").read_text().split()
            if (ROOT / source).is_dir():
                shutil.copytree(ROOT / source, target, dirs_exist_ok=True)
            else:
                shutil.copy(ROOT / source, target)
    [install] = [step for step in steps("RUN") if not step.startswith("useradd")]
    imports = "import shoal.agent.pooled, shoal.head.main, shoal.providers.kubernetes"
    for command in ["sh", "-c", moved(install)], json.loads(*steps("CMD")), ["python", "-c", imports]:
        subprocess.run(command, env=environ, cwd=tmp_path, check=True)


def test_the_images_account_is_the_one_that_the_manifests_name():
    uid = yaml.safe_load((DEPLOY / "kubernetes/node.yaml").read_text())["spec"]["securityContext"]["runAsUser"]
    _, head = yaml.safe_load_all((DEPLOY / "kubernetes/head.yaml").read_text())
    name = config.load(DEPLOY / "kubernetes/shoal.toml").scheduler.shared_account
    assert head["spec"]["template"]["spec"]["securityContext"]["runAsUser"] == uid
    assert steps("USER") == [str(uid)] and f"useradd --uid {uid} --create-home {name}" in steps("RUN")
