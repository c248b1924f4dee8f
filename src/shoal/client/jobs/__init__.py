"""Submitting and running jobs, and asking about them."""

from shoal.client.jobs.client import JobClient

__all__ = ["JobClient"]
