"""The method `train`."""

from steerline.methods.common import Methods


class TrainingMethods(Methods):
    async def train(self) -> None:
        raise NotImplementedError
