"""The node's side of jobs. `door` loads the rest when it is first needed."""
