"""Names the rank that slows a job down, and the reason."""
