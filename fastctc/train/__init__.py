"""A thin training loop that shows how to use the ops: `python -m fastctc.train --help`.

It is no framework. Its flags and the files that it writes are public; its Python names are not.
"""

__all__: list[str] = []
