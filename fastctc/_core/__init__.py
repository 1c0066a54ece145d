"""Turns the description of an op into everything that PyTorch needs in order to run it.

`op.py` has the description, and `entry.py` the public function. A call then takes one of the routes
in `routes.py`: straight to the backend (`passes.py`), or through `torch.ops` (`registered.py`).
"""
