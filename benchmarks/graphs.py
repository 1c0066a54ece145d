"""Turns contenders into CUDA graphs, whose replay leaves out Python and the launches."""

from collections.abc import Mapping

import torch

from benchmarks.contenders import Step

_MIN_STEPS = 4


class CaptureError(RuntimeError):
    """After it, torch's state is broken for the rest of the process."""


def synchronises(step: Step) -> bool:
    """Asked before capturing, because a capture that fails leaves torch's state broken."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    except RuntimeError as error:
        if "synchroniz" not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def capture(steps: Mapping[str, Step]) -> dict[str, tuple[Step, int]]:
    """For each step, a graph's replay and the number of steps in it: one for each copy of the
    inputs, or more. The graphs share their memory, as no result is read."""
    stream = torch.cuda.Stream()
    pool = torch.cuda.graph_pool_handle()
    graphs: dict[str, tuple[Step, int]] = {}
    for name, step in steps.items():
        count = max(getattr(step, "copies", 1), _MIN_STEPS)
        graph = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()  # libraries set up a workspace for each stream
        try:
            with torch.cuda.graph(graph, pool=pool, stream=stream):
                for _ in range(count):
                    step()
        except RuntimeError as error:
            raise CaptureError(f"{name} was not captured: {error}") from error
        graph.replay()
        graphs[name] = (graph.replay, count)
    return graphs
