"""The types that users' kernels, formulas, rules and layers are given, for their annotations."""

from tensorkit.functional.expression import Expr
from tensorkit.graph.trace import Value
from tensorkit.kernels.kernel import Launch
from tensorkit.kernels.language import Builder, Tensor, Variable

__all__ = ["Builder", "Expr", "Launch", "Tensor", "Value", "Variable"]
