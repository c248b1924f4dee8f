"""Shoal against Ray, Dask and `multiprocessing.Pool`. Run `make bench ARGS=--help` for the options.

`table` lists the workloads and their targets. Each `on_*` module has a `session` that starts a system, and a function
for every workload that the system can express. `runner` gives each `trial` of one a process of its own.
`growth` is a second command, which runs Shoal alone at two sizes.
"""
