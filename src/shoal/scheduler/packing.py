"""The choice among nodes that all have room: pack, so that GPUs are neither stranded nor cut into useless pieces."""

from shoal.scheduler.ladder import Ladder, first_member
from shoal.scheduler.nodes import Node, Part


class Packer:
    def __init__(self, nodes: dict[int, Node], free: dict[str, Ladder]) -> None:
        self._nodes = nodes
        self._free = free
        self._last_spread = -1
        self._in_use = 0

    def update(self, node: Node) -> None:
        if bool(node.tenancies) != bool(self._in_use & node.bit):
            self._in_use ^= node.bit

    def remove(self, node: Node) -> None:
        self._in_use &= ~node.bit

    def observe(self, part: Part) -> None:
        pass

    def choose(self, part: Part, among: int) -> int:
        if not part.need:
            later = among >> self._last_spread + 1 << self._last_spread + 1
            self._last_spread = first_member(later or among)
            return self._last_spread
        return first_member(among & self._in_use or among)
