"""Tasks, actors, refs and the workers that run them."""
