"""The one process that schedules. It never runs or unpickles users' code."""
