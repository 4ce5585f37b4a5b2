"""Schedules sections for a target, and prints them as C++."""
