"""Answers from a store, with or without a daemon."""
