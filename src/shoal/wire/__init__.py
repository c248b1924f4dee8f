"""Frames, connections and the loop that serves them."""
