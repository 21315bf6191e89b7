"""Picks, checks and remembers the fastest attention kernel."""
