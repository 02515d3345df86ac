"""Symbolic differentiation: the reverse sweep, and what builds on it."""

from gradir.autodiff import control
from gradir.autodiff.derivatives import hessian, hvp, jacobian, jvp
from gradir.autodiff.overrides import custom_gradient, prevent_gradient
from gradir.autodiff.reverse import gradients
from gradir.autodiff.sweep import Sweep, pull_back
