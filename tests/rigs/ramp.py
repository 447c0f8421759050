"""ramp.py MEBIBYTES COMMAND: takes that much memory little by little, and then runs the command."""

import os
import sys
import time

usual = 0.03 if "YURT_TEST_GUEST" in os.environ else 0.004  # Emulation slows yurt too.
pause, blocks = float(os.environ.get("RAMP_PAUSE", usual)), []
for _ in range(int(sys.argv[1])):
    blocks.append(b"x" * 2**20)
    time.sleep(pause)
sys.exit(bool(os.system(sys.argv[2])))
