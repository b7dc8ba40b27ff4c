"""Which commit of a model to load, so that a resumed job goes on with the weights that it began with."""

from pathlib import Path


def revision_to_resume(model: str, *, stored_model: str, stored_revision: str) -> str | None:
    """Returns the revision at which to load `model`, for a folder that was begun on `stored_model`.

    It is None if the folder holds another model's results, or if no part of `model` comes from the hub.
    """
    folder = Path(model).expanduser()
    if not folder.is_dir():
        return stored_revision if model == stored_model else None
    # An adapter's revision is "<its own>+<its base's>", and the base may come from the hub.
    is_adapter = "+" in stored_revision
    if is_adapter and str(folder.resolve()) == stored_model:
        return stored_revision
    return None
