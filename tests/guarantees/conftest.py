"""The fixtures that these tests share with those of the runtime."""

from tests.runtime.conftest import board  # noqa: F401
