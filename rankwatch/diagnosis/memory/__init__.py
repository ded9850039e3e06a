"""Explains a death for lack of memory: whose limit, who held it, since when, what to do."""
