"""Rewrites of the FX graph, before any of it is lowered."""
