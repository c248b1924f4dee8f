"""Shoal's interfaces beside what each replaces. Every system runs the same code, on small inputs and on large ones."""
