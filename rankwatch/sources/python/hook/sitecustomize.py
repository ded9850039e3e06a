"""Runs the job's own sitecustomize as if this one were not there, and then starts the recorder.

Any Python can come across this file, so it is valid even in Python 2.
"""

import os
import sys

if __name__ == "sitecustomize":
    here = os.path.dirname(__file__)
    try:
        recorder = __import__("_rankwatch_recorder") if sys.hexversion >= 0x03080000 else None
    except Exception:
        recorder = None
    sys.path[:] = [entry for entry in sys.path if entry != here]
    this = sys.modules.pop(__name__)  # Python 2 empties a module that nothing refers to
    try:
        # If there is none, `site` expects this very ImportError.
        __import__("sitecustomize")
    finally:
        if recorder:
            recorder.start()
