"""Reads README.md and docs/, for the tests of the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
FENCED = re.compile(r"(?ms)^```(\w*)\n(.*?)^```$")


def blocks(page, *languages):
    return [code for language, code in FENCED.findall(PAGES[page].read_text()) if language in languages]


def sections(path):
    """By anchor, each with its subsections. The empty anchor is the whole page."""
    text = path.read_text()
    masked = FENCED.sub(lambda block: " " * len(block[0]), text)  # a comment in code is no heading
    headings = [(len(found[1]), found[2], found.start()) for found in re.finditer(r"(?m)^(#+) (.*)", masked)]
    found = {"": text}
    for depth, title, start in headings:
        end = next((at for other, _, at in headings if at > start and other <= depth), None)
        found.setdefault(re.sub(r"[^\w -]", "", title).lower().replace(" ", "-"), text[start:end])
    return found


def links(text):
    """Each local link's path and anchor."""
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`\n]*`", "", FENCED.sub("", text)))


def with_linked(page, row):
    """A row of a reference, and the sections that it sends the reader to."""
    return "\n".join([row, *(sections(PAGES[path or page])[anchor] for path, anchor in links(row))])


def rows(text):
    return [line for line in text.splitlines() if line.startswith("| ")]


def cell(row, number):
    return re.split(r"(?<!\\)\|", row)[number + 1].strip()


def code_words(text):
    """The names and flags that are written as code."""
    code = [block for _, block in FENCED.findall(text)] + re.findall(r"`([^`]+)`", FENCED.sub("", text))
    return set(re.findall(r"(?:--)?\w[\w-]*", " ".join(code)))
