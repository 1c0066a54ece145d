"""Runs a test file as real gloo processes on loopback."""

import datetime
import subprocess
import sys

import pytest
import torch.distributed as dist

from subprocesses import environment


def launch(script, folder, size=2, **variables):
    if sys.platform != "linux" or not dist.is_available():
        pytest.skip("needs gloo on Linux's loopback interface")
    env = environment(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", **variables)
    env["PYTHONFAULTHANDLER"] = "1"  # or a rank that crashes says nothing
    logs = [folder / f"{rank}.log" for rank in range(size)]
    processes = []
    for rank, log in enumerate(logs):
        with log.open("w") as file:
            command = [sys.executable, script, str(rank), str(size), folder / "store"]
            processes.append(subprocess.Popen(command, env=env, stdout=file, stderr=file))
    try:
        codes = [process.wait(timeout=600) for process in processes]
    finally:
        for process in processes:
            process.kill()
    output = "".join(log.read_text() for log in logs)
    assert (codes, output.count("done\n")) == ([0] * size, size), f"{output}\nexit codes: {codes}"


def join(main):
    """For the script's `__main__`."""
    rank, size, store = sys.argv[1:]
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group(
        "gloo", f"file://{store}", timeout, world_size=int(size), rank=int(rank)
    )
    main()
    dist.barrier()
    print("done", flush=True)
    dist.destroy_process_group()
