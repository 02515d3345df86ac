"""The rarer trigonometric and hyperbolic functions, which imported models may use."""

from __future__ import annotations

import numpy as np

from gradir.ir import Tensor, Trait
from gradir.ir.scalars import library_function
from gradir.ops.transcendental import Smooth, sqrt


class Tan(Smooth):
    function, expression = np.tan, library_function("tan")

    def chain(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return g * (1 + y * y)


class Asin(Smooth):
    function, expression = np.arcsin, library_function("asin")

    def chain(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return g / sqrt((1 - x) * (1 + x))


class Acos(Smooth):
    function, expression = np.arccos, library_function("acos")

    def chain(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return -g / sqrt((1 - x) * (1 + x))


class Atan(Smooth):
    function, expression = np.arctan, library_function("atan")

    def chain(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return g / (1 + x * x)


class Sinh(Smooth):
    function, expression = np.sinh, library_function("sinh")

    def chain(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return g * Cosh()(x)


class Cosh(Smooth):
    function, expression = np.cosh, library_function("cosh")

    def chain(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return g * Sinh()(x)


class Asinh(Smooth):
    function, expression = np.arcsinh, library_function("asinh")

    def chain(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return g / sqrt(x * x + 1)


class Acosh(Smooth):
    traits = Trait.ELEMENTWISE
    function, expression = np.arccosh, library_function("acosh")

    def chain(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return g / sqrt((x - 1) * (x + 1))


class Atanh(Smooth):
    function, expression = np.arctanh, library_function("atanh")

    def chain(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return g / ((1 - x) * (1 + x))
