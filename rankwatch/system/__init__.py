"""The only code that changes the node: cgroup placement, the unit, and the journal."""
