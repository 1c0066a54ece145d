"""Python imports this as it starts, if this folder is on PYTHONPATH."""

import os
import sys
import traceback
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[3]))  # the clone, which has devtools/

from devtools import simulated_gpu

if simulated_gpu.is_active():
    try:
        simulated_gpu.install()
    except BaseException:  # Python would report it and go on, on the CPU
        traceback.print_exc()
        os._exit(1)
