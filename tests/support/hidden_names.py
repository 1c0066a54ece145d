"""Imports fastctc as if torch lacked some names. torch's own code keeps them, as after a rename."""

import importlib
import multiprocessing
import os
import pkgutil
import sys
from concurrent.futures import ProcessPoolExecutor

from devtools import simulated_gpu


def _refusals_here(paths, features, on_gpu):
    assert "fastctc" not in sys.modules
    resolve_name = pkgutil.resolve_name
    asked = set()

    def resolve_unless_hidden(path):
        asked.add(path)
        if path in paths:
            raise AttributeError(path)
        return resolve_name(path)

    pkgutil.resolve_name = resolve_unless_hidden
    if on_gpu:
        os.environ.update(simulated_gpu.environment())
        simulated_gpu.install()
    checks = importlib.import_module("feature_cases")
    refusals = {}
    for feature in features:
        try:
            getattr(checks, feature)()
        except NotImplementedError as error:
            refusals[feature] = str(error)
    return refusals, asked


def refusals_without(paths, features, on_gpu=False):
    """Runs these functions of `feature_cases` in a new process. Returns the message of each that
    raised NotImplementedError, and all paths that fastctc looked for. Other errors are raised."""
    context = multiprocessing.get_context("spawn" if on_gpu else "forkserver")
    if not on_gpu:
        context.set_forkserver_preload(["torch._dynamo", "torch.export._trace", "pytest"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_refusals_here, paths, features, on_gpu).result()
