"""A process's connection to a cluster."""
