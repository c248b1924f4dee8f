"""Ray-style tasks, actors and GPUs under a capacity scheduler."""
