"""The method `judge`."""

from steerline.methods.common import Methods


class JudgingMethods(Methods):
    async def judge(self) -> None:
        raise NotImplementedError
