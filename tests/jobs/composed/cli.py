"""A framework's command, which runs the real one: cli.py check|exit COMMAND..."""

import subprocess
import sys

if sys.argv[1] == "check":
    subprocess.run(sys.argv[2:], check=True)
else:
    sys.exit(subprocess.run(sys.argv[2:]).returncode)
