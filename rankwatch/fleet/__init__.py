"""The optional PostgreSQL store of many nodes' jobs. See docs/fleet.md."""
