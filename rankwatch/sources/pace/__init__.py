"""Samples how a job's ranks spend their time, with no probe and in every tier."""
