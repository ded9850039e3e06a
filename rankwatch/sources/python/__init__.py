"""What is read of Python programs: where the interpreter is, samples and tracebacks."""
