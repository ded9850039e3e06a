"""Reports and listings as text. Whatever came from a job passes through `printable`."""
