"""How this copy of rankwatch was installed."""

import sys

# From the deb, the rpm or the image, whose Python has no pip and is always here.
IS_PACKAGED = sys.prefix == "/usr/lib/rankwatch"
