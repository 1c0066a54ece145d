"""The ops that the contract tests, and others like them, try one by one."""

from fastctc._core.routes import ROUTES

# Those of the table that have passes of their own, by name.
AUTOGRAD_OPS = {name: routes.op for name, routes in ROUTES.items()}
