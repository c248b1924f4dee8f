"""A cluster of several nodes on one machine, for tests."""

from shoal.testing.cluster import Cluster, Node

__all__ = ["Cluster", "Node"]
