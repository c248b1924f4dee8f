"""Shoal behind the interfaces of other libraries."""
