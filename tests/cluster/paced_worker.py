"""`twinserve`, pausing after each step for the seconds in the file that is its first argument."""

import sys
import time
from pathlib import Path

from twinserve_cli.main import main
from twinserve_engine.loading import LoadedModel

pace, after_step = Path(sys.argv.pop(1)), LoadedModel.after_step


def pause(loaded):
    after_step(loaded)
    started = time.monotonic()
    while time.monotonic() - started < float(pace.read_text() or 0):
        time.sleep(0.005)


LoadedModel.after_step = pause
main()
