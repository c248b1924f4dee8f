"""Inputs that are large or numerous, on Shoal and on Ray."""
