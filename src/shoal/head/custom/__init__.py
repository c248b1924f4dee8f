"""Custom frameworks, which manage their own leases."""
