"""Python imports this as it starts, if this folder is on PYTHONPATH."""

import os
import sys
import traceback

import simulated_gpu

if simulated_gpu.is_active():
    sys.path.append(str(simulated_gpu.HERE.parents[2]))  # a clone that is not installed
    try:
        simulated_gpu.install()
    except BaseException:  # Python would report it and go on, on the CPU
        traceback.print_exc()
        os._exit(1)
