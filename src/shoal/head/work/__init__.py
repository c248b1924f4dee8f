"""Programs' work: their applications, task leases, actors and placement groups."""
