"""Gives a trained torch model task-based layers."""

from tnlearn.modules.conversion.swap import convert, left_alone

__all__ = ["convert", "left_alone"]
