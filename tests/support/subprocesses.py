"""For the Python processes that tests start."""

import os
from pathlib import Path

HERE = Path(__file__).parent


def environment(**variables):
    """This process's variables, but those that would make a new pytest think that it is a worker.
    The modules of this folder and of devtools/ can be imported. A variable that is given as None is
    left out."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
    found = {k: v for k, v in (inherited | variables).items() if v is not None}
    paths = filter(None, [found.get("PYTHONPATH"), str(HERE), str(HERE.parents[1])])
    return found | {"PYTHONPATH": os.pathsep.join(paths)}
