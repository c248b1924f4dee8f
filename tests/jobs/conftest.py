import pytest

from tests.jobs.world import World
from tests.runtime.conftest import board  # noqa: F401


@pytest.fixture
def make(tmp_path):
    """Gives a function that makes the test's one `World`."""
    worlds = []
    yield lambda *queues, **settings: worlds.append(World(tmp_path, *queues, **settings)) or worlds[0]
    for world in worlds:
        world.close()


@pytest.fixture
def world(make):
    """One node with two CPUs."""
    return make()
