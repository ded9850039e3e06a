"""Measurements against the budgets in docs/performance.md. They watch only their own processes."""
