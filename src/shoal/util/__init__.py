"""What Ray keeps in `ray.util`, and the standard library's ways of running many calls."""

from shoal.util import scheduling_strategies as scheduling_strategies
from shoal.util.actor_pool import ActorPool as ActorPool
from shoal.util.placement_group import *  # noqa: F403  # as in Ray, the function then hides the module of its name
