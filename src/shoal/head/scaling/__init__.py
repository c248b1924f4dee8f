"""Pools of nodes that engines start and stop."""
