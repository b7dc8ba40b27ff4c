"""`steerline judge`"""


def judge() -> None:
    raise NotImplementedError
