"""The command that starts one of Shoal's own processes."""

from collections.abc import Sequence


def python_command(python: bytes, path: Sequence[bytes], module: str) -> list[bytes]:
    """Run `module.main()`, unbuffered, with a program's interpreter and `sys.path`, and an empty `__main__`."""
    code = f"import sys; sys.path[:] = sys.argv[1:]; del sys.argv[1:]; from {module} import main; main()"
    return [python, b"-u", b"-c", code.encode(), *path]
