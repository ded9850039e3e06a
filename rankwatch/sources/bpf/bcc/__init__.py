"""The bcc tier: the same probes, compiled on the node against its kernel's headers."""
