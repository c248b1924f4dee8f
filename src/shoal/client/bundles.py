"""A program's `working_dir` and `py_modules` as one zip, for nodes that share no file system with it."""

import contextlib
import io
import os
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from shoal.model.archives import unpack

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

LIMIT = 256 * 2**20

_ALWAYS_EXCLUDED = (".git", ".venv", "venv", "__pycache__")

Source = str | os.PathLike[str]
Rules = list[tuple[Path, "GitIgnoreSpec"]]  # the first that has a verdict decides, so the nearest comes first


def pack(
    working_dir: Source | None = None,
    py_modules: Sequence[Source | ModuleType] = (),
    excludes: Sequence[str] = (),
    *,
    as_git: bool = False,
) -> bytes:
    """With `as_git`, the rules of the repository that `working_dir` lies in count too."""
    for name, value in (("py_modules", py_modules), ("excludes", excludes)):
        if not isinstance(value, list | tuple):
            raise TypeError(f"runtime_env[{name!r}] must be a list, not {value!r}.")
    files: dict[str, Path] = {}
    if working_dir is not None:
        root = _existing(working_dir, "working_dir")
        if not root.is_dir():
            raise ValueError(f"runtime_env['working_dir'] must be a folder, and {root} is not.")
        files["working_dir"] = root
        files.update(
            (f"working_dir/{path.relative_to(root)}", path)
            for path in _walk(root, excludes, _outer_rules(root) if as_git else [])
        )
    for module in py_modules:
        if isinstance(module, ModuleType):
            module = next(iter(getattr(module, "__path__", ())), None) or module.__file__ or module.__name__
        root = _existing(module, "py_modules")
        if not (root.is_dir() or root.suffix == ".py"):
            raise ValueError(f"runtime_env['py_modules'] takes modules, folders and .py files, not {root}.")
        found = _walk(root, excludes, []) if root.is_dir() else [root]
        files.update((f"py_modules/{path.relative_to(root.parent)}", path) for path in found)

    sizes = {path: path.stat().st_size for path in files.values() if path.is_file()}
    if sum(sizes.values()) > LIMIT:
        raise ValueError(
            f"runtime_env would ship {sum(sizes.values()) / 2**20:,.0f} MiB, and the limit is {LIMIT >> 20}. "
            f"The largest file is {max(sizes, key=sizes.__getitem__)}. List data in 'excludes' or in .gitignore."
        )
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
        for name, path in files.items():
            archive.write(path, name)
    return packed.getvalue()


def _existing(source: Source, field: str) -> Path:
    path = Path(source).expanduser()
    if not path.exists():
        raise ValueError(f"runtime_env[{field!r}] names {os.fspath(source)!r}, which is not a local file or folder.")
    return Path(os.path.abspath(path))


def _rules(folder: Path, name: str = ".gitignore") -> Rules:
    from pathspec import GitIgnoreSpec

    if not (file := folder / name).is_file():
        return []
    return [(folder, GitIgnoreSpec.from_lines(os.fsdecode(file.read_bytes()).splitlines()))]


def _is_ignored(path: Path, rules: Rules) -> bool:
    ending = "/" if path.is_dir() else ""
    verdicts = (spec.check_file(f"{path.relative_to(base)}{ending}").include for base, spec in rules)
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _outer_rules(root: Path) -> Rules:
    """None, if they leave out the folder itself: then it is no part of that repository."""
    rules: Rules = []
    for folder in (root, *root.parents):
        rules += _rules(folder) if folder != root else []
        if (folder / ".git").exists():
            rules += _rules(folder, ".git/info/exclude")
            return [] if folder != root and _is_ignored(root, rules) else rules
    return []


def _walk(root: Path, excludes: Sequence[str], outer: Rules) -> Iterator[Path]:
    """All below a folder that neither `excludes` nor a .gitignore leaves out. It follows links, but not in circles."""
    from pathspec import GitIgnoreSpec

    first = [(root, GitIgnoreSpec.from_lines([*_ALWAYS_EXCLUDED, *excludes]))]

    def walk(folder: Path, rules: Rules, above: set[Path]) -> Iterator[Path]:
        rules = _rules(folder) + rules
        for path in sorted(folder.iterdir()):
            if _is_ignored(path, first + rules):
                continue
            if path.is_file():
                yield path
            elif path.is_dir() and path.resolve() not in above:
                yield path
                yield from walk(path, rules, above | {path.resolve()})

    return walk(root, outer, {root.resolve()})


def enter(bundle: str) -> None:
    """In a fork server: unpack a bundle beside itself, unless another has, and run from it."""
    target = Path(bundle).with_suffix("")
    if not target.exists():
        draft = tempfile.mkdtemp(dir=target.parent)
        unpack(bundle, draft)
        with contextlib.suppress(OSError):  # another has just done the same
            os.rename(draft, target)
    folders = [str(folder) for folder in (target / "working_dir", target / "py_modules") if folder.exists()]
    sys.path[:0] = folders
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (*folders, os.environ.get("PYTHONPATH"))))
    if (target / "working_dir").exists():
        os.chdir(target / "working_dir")
