"""Finds secrets in text, one module for each way of telling them. `model.masking` applies them.

Every finder yields spans, and does a bounded amount of work for each character.
"""
