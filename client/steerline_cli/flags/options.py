"""Single flags that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Option

from steerline_data.errors import SteerlineError

OUT_FOLDER = Option("--out", metavar="DIR", help="The folder to write. The same command resumes it.")
OutFolder = Annotated[Path, OUT_FOLDER]
SkipTooLong = Annotated[
    bool, Option("--skip-too-long", help="Leave out over-long prompts, and list them in the manifest.")
]
PositiveLabel = Annotated[str | None, Option(help="The positive label. Default: 1, true, yes or positive.")]
FoldGroupColumn = Annotated[str | None, Option(help="Rows that share this column's value stay in one fold.")]
VectorName = Annotated[str | None, Option(help="The vector's name. Default: the name of --out.")]
VECTORS_OUT = Option("--out", metavar="FILE", help="The vector set to write: .safetensors or .gguf.")


def parse_numbers(text: str, flag: str) -> list[float]:
    if not text:
        return []
    try:
        return [float(number) for number in text.split(",")]
    except ValueError:
        raise SteerlineError(f"{flag} takes numbers with commas between, such as -1,0.5; not {text!r}") from None
