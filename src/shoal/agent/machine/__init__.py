"""The node's cores, memory and cards."""
