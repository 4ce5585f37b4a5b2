"""Decides which values share a kernel."""
