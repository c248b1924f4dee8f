"""Shared memory, and the count of who holds each object."""
