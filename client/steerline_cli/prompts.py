"""The flags that say how to read PROMPTS."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from steerline_data.errors import SteerlineError
from steerline_data.positions import parse_positions

if TYPE_CHECKING:
    import steerline as sl

PromptFiles = Annotated[
    list[Path],
    Argument(metavar="PROMPTS...", help="Files or globs: CSV, TSV, .xlsx, JSON, JSON Lines, Parquet or plain lines."),
]
Encoding = Annotated[
    str | None, Option("--encoding", help="Such as windows-1251. Default: UTF-8, UTF-16 or Windows-1252.")
]
TextColumn = Annotated[str | None, Option("--text-column", help="The column of prompts. Default: text.")]
IdColumn = Annotated[str | None, Option("--id-column", help="The column of ids. Default: id, else the row number.")]
Keep = Annotated[str, Option("--keep", metavar="COLS", help="Columns to carry into the output, with commas between.")]
Chat = Annotated[bool, Option("--chat", help="Wrap each text as a user's turn.")]
Prefill = Annotated[str, Option("--prefill", help="The start of the assistant's answer, for rows without their own.")]
ShowTokens = Annotated[bool, Option("--show-tokens", help="Print the first prompt's tokens, positions marked.")]
Layers = Annotated[str, Option("--layers", help="all, or a list such as 3,5-9.")]
ReadPositions = Annotated[
    str | None, Option("--positions", help="last, all, or indices such as -2 or 1:. Default: last; with --pool, all.")
]
Pool = Annotated[str | None, Option("--pool", help="mean: over the positions, without position 0 unless it is named.")]


def read(
    paths: list[Path],
    encoding: str | None,
    text_column: str | None,
    id_column: str | None,
    keep: str,
    chat: bool,
    prefill: str,
    scored: bool = False,
) -> tuple[list["sl.Prompt"], dict[str, list[Any]]]:
    """The file's prompts, and the columns to keep."""
    from steerline_data.prompt_files import PromptFormat, read_labels, read_prompts, split_row

    form = PromptFormat(text_column, id_column, chat, prefill, scored, encoding)
    table = form.read(paths)
    return read_prompts(table, form), read_labels(table, split_row(keep))


def refuse_too_long(client: "sl.Client", prompts: Sequence["sl.Prompt"]) -> int:
    """Before any work. Returns their tokens in all."""
    from steerline.job import too_long

    tokens = client.tokenize(prompts)
    if ids := [str(prompt.id) for prompt, found in zip(prompts, tokens, strict=True) if found.too_long]:
        raise SteerlineError(f"{too_long(client.info(), ids)}; shorten them")
    return sum(found.count for found in tokens)


def show(
    client: "sl.Client",
    prompt: "sl.Prompt",
    positions: Sequence[str],
    choices: Sequence[str] = (),
    window: int | None = None,
    pooled: bool = False,
) -> None:
    """Prints the prompt's tokens (of its first window), with a star at the positions that are read or steered."""
    [tokens] = client.tokenize([prompt], choices, window=window, pieces=True)
    count = min(tokens.count, window or tokens.count)
    marked = {at for text in positions for at in parse_positions(text).resolve(count, pooled)}
    for at in range(count):
        print(f"{'*' if at in marked else ' '} {at:4} {tokens.token_ids[at]:7} {tokens.pieces[at]!r}")
    sys.stdout.flush()
