"""Inputs that are large or numerous, on Shoal and on Ray. `--scale` multiplies the size of each."""
