"""The process that manages one node: its workers, shared objects and their output."""
