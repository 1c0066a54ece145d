"""Runs a Python module on the simulated GPUs, such as `-m fastctc check`."""

import argparse
import os
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2]))

from devtools.simulated_gpu import TRITON_MODES, environment

parser = argparse.ArgumentParser("python devtools/simulated_gpu", description=__doc__)
modes = "; ".join(f"{name}: {effect}" for name, effect in TRITON_MODES.items())
parser.add_argument("--triton", choices=TRITON_MODES, default="specialise", help=modes)
parser.add_argument("--current", type=int, choices=[0, 1], default=0, help="the current device")
parser.add_argument("-m", nargs=argparse.REMAINDER, required=True, help="a module, and arguments")
args = parser.parse_args()
variables = os.environ | environment(args.triton, args.current)
os.execve(sys.executable, [sys.executable, "-m", *args.m], variables)
