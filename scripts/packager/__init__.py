"""Builds the deb, the rpm, the image and the wheel. scripts/package runs it."""
