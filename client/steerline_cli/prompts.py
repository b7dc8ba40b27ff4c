"""The flags that say how to read PROMPTS."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from steerline_data.positions import parse_positions

if TYPE_CHECKING:
    import steerline as sl

PromptFile = Annotated[Path, Argument(metavar="PROMPTS", help="CSV, TSV, JSON, JSON Lines, Parquet or plain lines.")]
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
    path: Path,
    text_column: str | None,
    id_column: str | None,
    keep: str,
    chat: bool,
    prefill: str,
    scored: bool = False,
) -> tuple[list["sl.Prompt"], dict[str, list[Any]]]:
    """The file's prompts, and the columns to keep."""
    from steerline_data.prompt_files import PromptFormat, read_labels, read_prompts, split_row
    from steerline_data.user_tables import read_table

    table = read_table(path)
    return read_prompts(table, PromptFormat(text_column, id_column, chat, prefill, scored)), read_labels(
        table, split_row(keep)
    )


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
