"""`patch` and `unpatch`. Nothing imports this package until one of them is used.

`api.py` has those two functions and the list of libraries. Each of `libraries/` offers swaps, which
are built on `swap/`. The swapped output layers return the tensor in `logits/`.
"""

from fastctc import _pickles

_pickles.publish_patch()
