"""The rarer trigonometric and hyperbolic functions, which imported models may use."""

from __future__ import annotations

import numpy as np

from gradir.ir import Tensor
from gradir.ops.transcendental import Smooth, sqrt


class Tan(Smooth):
    function = np.tan

    def chain(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return g * (1 + y * y)


class Asin(Smooth):
    function = np.arcsin

    def chain(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return g / sqrt((1 - x) * (1 + x))


class Acos(Smooth):
    function = np.arccos

    def chain(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return -g / sqrt((1 - x) * (1 + x))


class Atan(Smooth):
    function = np.arctan

    def chain(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return g / (1 + x * x)


class Sinh(Smooth):
    function = np.sinh

    def chain(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return g * Cosh()(x)


class Cosh(Smooth):
    function = np.cosh

    def chain(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return g * Sinh()(x)


class Asinh(Smooth):
    function = np.arcsinh

    def chain(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return g / sqrt(x * x + 1)


class Acosh(Smooth):
    function = np.arccosh

    def chain(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return g / sqrt((x - 1) * (x + 1))


class Atanh(Smooth):
    function = np.arctanh

    def chain(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return g / ((1 - x) * (1 + x))
