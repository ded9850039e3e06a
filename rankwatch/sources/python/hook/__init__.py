"""What `run --hook` loads into a job's interpreters. This folder is put on their PYTHONPATH."""
