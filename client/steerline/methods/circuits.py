"""The edges that carry a behaviour, and how much of it they carry."""

from steerline.methods.common import Methods


class CircuitMethods(Methods):
    pass
