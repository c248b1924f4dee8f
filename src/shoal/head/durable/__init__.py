"""What outlasts the head: its journal, and the way back from it."""
