"""Reads the memory of processes, cgroups and the host."""
