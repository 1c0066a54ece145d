"""`fastctc check`: what is installed, whether its results are right, and how fast it is."""

from fastctc._check.report import check
from fastctc._check.runs import differentiable

__all__ = ["check", "differentiable"]
