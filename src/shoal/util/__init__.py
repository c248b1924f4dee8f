"""What Ray keeps in `ray.util`."""

from shoal.util import scheduling_strategies as scheduling_strategies
from shoal.util.placement_group import *  # noqa: F403  # as in Ray, the function then hides the module of its name
