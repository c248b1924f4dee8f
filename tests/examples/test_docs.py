"""The manual's first examples run, and its links lead somewhere."""

import re
import subprocess
import sys

import pytest


@pytest.mark.parametrize("page", ["README.md", "docs/api.md"])
def test_the_first_example_prints_what_it_says(pytestconfig, page):
    source = re.search(r"(?s)```python\n(.*?)```", (pytestconfig.rootpath / page).read_text())[1]
    output = subprocess.run([sys.executable, "-c", source], stdout=subprocess.PIPE, text=True, check=True).stdout
    assert source.rstrip().endswith(f"# {output.strip()}")


def test_every_link_names_a_file_and_a_heading_that_exist(pytestconfig):
    root, broken = pytestconfig.rootpath, []
    for page in (root / "README.md", *root.glob("docs/*.md")):
        prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text())
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor and target.exists() else []
            anchors = {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_every_test_that_a_guarantee_names_exists(pytestconfig):
    root = pytestconfig.rootpath
    sources = "".join(path.read_text() for path in root.glob("tests/**/*.py"))
    named = re.findall(r"`(tests?[_/][\w/.]+)`", (root / "docs/guarantees.md").read_text())
    assert named
    assert [name for name in named if f"def {name}(" not in sources and not (root / name).exists()] == []
