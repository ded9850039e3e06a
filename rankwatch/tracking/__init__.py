"""Turns events into the evidence of live jobs. No I/O: it returns requests for the daemon."""
