import sys

from rankwatch.cli import main

sys.exit(main())
