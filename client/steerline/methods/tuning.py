"""The method `tune`."""

from steerline.methods.common import Methods


class TuningMethods(Methods):
    async def tune(self) -> None:
        raise NotImplementedError
