"""Wires sources, tracking, diagnosis and the store together, and serves the socket."""
