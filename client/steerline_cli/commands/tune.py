"""`steerline tune`"""


def tune() -> None:
    raise NotImplementedError
