"""Collectors: they read what no event brings, off the event loop, for the tracker to record."""
