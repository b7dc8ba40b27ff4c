"""The flags that say how to read PROMPTS."""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from steerline_data.errors import SteerlineError
from steerline_data.positions import Positions
from steerline_data.readers.formats.inputs import Input, Typed

if TYPE_CHECKING:
    import steerline as sl
    from steerline.runner.corpus import Corpus
    from steerline_data.readers.prompts.prompt_format import PromptFormat

PromptFiles = Annotated[
    list[Path] | None,
    Argument(
        metavar="PROMPTS",
        help="Files or globs: CSV, TSV, JSON, JSON Lines or plain lines (also as .gz or .zst), .xlsx, Parquet, Arrow. "
        "- is standard input.",
    ),
]
NegativePrompts = Annotated[
    list[str] | None,
    Option(
        "--negative-prompt",
        metavar="TEXT",
        help="A negative text, where each --prompt is a positive one. May be repeated.",
    ),
]
Encoding = Annotated[
    str | None, Option("--encoding", help="Of files with no byte-order mark, such as windows-1252. Default: UTF-8.")
]
Keep = Annotated[
    list[str] | None,
    Option("--keep", metavar="COLS", help="Columns to carry into the output, with commas between. May be repeated."),
]
ShowTokens = Annotated[bool, Option("--show-tokens", help="Print the first prompt's tokens, positions marked.")]
Layers = Annotated[str, Option("--layers", help="all, or a list such as 3,5-9.")]
ReadPositions = Annotated[
    str | None, Option("--positions", help="last, all, @span, or indices such as -2. Default: last; with --pool, all.")
]
Window = Annotated[int | None, Option("--window", help="Cut long documents into pieces of this many tokens.")]
Pool = Annotated[str | None, Option("--pool", help="mean: over the positions, without position 0 unless it is named.")]


@dataclass(frozen=True)
class PromptFlags:
    prompt: Annotated[
        list[str] | None, Option(metavar="TEXT", help="A prompt, in place of a file. May be repeated.")
    ] = None
    encoding: Encoding = None
    stdin_format: Annotated[
        str | None, Option(help="What - holds, where its start does not show it: txt, csv, tsv, json or jsonl.")
    ] = None
    escapes: Annotated[bool, Option("--escapes", help="Read \\n in a text as a line break, and \\t as a tab.")] = False
    field: Annotated[str | None, Option(help="The list to read from a JSON object, such as train.")] = None
    text_column: Annotated[
        str | None, Option(help="The column of prompts, or a path into one, such as meta.question. Default: text.")
    ] = None
    messages_column: Annotated[
        str | None, Option(help="The column of conversations. Default: messages or conversations.")
    ] = None
    template: Annotated[
        str | None, Option(help="Make each text from its row's columns, as in 'Q: {question}\\nA:'.")
    ] = None
    id_column: Annotated[str | None, Option(help="The column of ids. Default: id, else the row number.")] = None
    ignore_column: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Give no meaning to a column such as choices or id. May be repeated."),
    ] = None
    span: Annotated[
        list[str] | None,
        Option(
            metavar="COLUMN", help="Its cell is a part of the prompt, which positions call @COLUMN. May be repeated."
        ),
    ] = None
    skip_empty: Annotated[
        bool, Option("--skip-empty", help="Leave out rows with no prompt, and list them in the output.")
    ] = False
    sample: Annotated[
        int | None, Option(min=1, metavar="N", help="Take N rows at random: the same ones every time.")
    ] = None
    sample_seed: Annotated[int, Option(min=0, help="Another seed gives another --sample.")] = 0
    chat: Annotated[bool, Option("--chat", help="Wrap each text as a user's turn.")] = False
    system: Annotated[str, Option(help="A system message, for conversations without their own.")] = ""
    prefill: Annotated[str, Option(help="The start of the assistant's answer, for rows without their own.")] = ""
    template_option: Annotated[
        list[str] | None,
        Option(metavar="KEY=JSON", help="For the chat template, such as enable_thinking=true. May be repeated."),
    ] = None
    bos: Annotated[bool, Option("--bos", help="Lead each text with the model's start token, unless it has one.")] = (
        False
    )

    @property
    def template_options(self) -> dict[str, Any]:
        return parse_template_options(self.template_option)

    def format(self) -> "PromptFormat":
        from steerline_data.readers.prompts.prompt_format import PromptFormat

        not_about_files = ("prompt", "template_option", "bos")
        given = {one.name: getattr(self, one.name) for one in fields(self) if one.name not in not_about_files}
        given |= {"ignore_column": self.ignore_column or (), "span": self.span or ()}
        return PromptFormat(**given)

    def inputs(self, files: Sequence[Path] | None) -> list[Input]:
        """Returns the files, or else the texts of --prompt as a table."""
        if bool(files) == bool(self.prompt):
            raise SteerlineError("give either PROMPTS, which is files or - for standard input, or --prompt TEXT")
        return [Typed("--prompt", {"text": self.prompt})] if self.prompt else list(files or ())

    def labelled_inputs(
        self, files: Sequence[Path] | None, label_column: str | None, negative_prompts: list[str] | None
    ) -> tuple[list[Input], str | None]:
        """Returns the inputs and their column of labels, in which each --prompt is positive."""
        inputs = self.inputs(files)
        if not self.prompt and not negative_prompts:
            return inputs, label_column
        if not self.prompt or not negative_prompts or label_column:
            raise SteerlineError(
                "give the positive texts with --prompt and the negative ones with --negative-prompt, "
                "and no file or --label-column"
            )
        labels = ["positive"] * len(self.prompt) + ["negative"] * len(negative_prompts)
        columns = {"text": [*self.prompt, *negative_prompts], "label": labels}
        return [Typed("--prompt and --negative-prompt", columns)], "label"


def read_corpus(
    inputs: Sequence[Input], form: "PromptFormat", keep: list[str] | None, folder: Path | None = None
) -> "Corpus":
    """Reads the first block, for a job that goes on reading as it fills `folder`. Without one, that is every row."""
    from steerline.runner import corpus

    return corpus.Corpus(corpus.PromptFiles(inputs, form, kept_columns(keep)), folder)


def warn_of_padding(client: "sl.Client", prompts: Sequence["sl.Prompt"]) -> None:
    from steerline.runner.checks import check_padding
    from steerline.runner.padding import UnmaskedIds

    check_padding(client.info(), UnmaskedIds.among(dict(enumerate(prompts)), "prompt"))


def kept_columns(keep: Sequence[str] | None) -> list[str]:
    from steerline_data.readers.formats.cells import split_row

    return [column for given in keep or () for column in split_row(given)]


def report_skipped(ids: Sequence[str]) -> None:
    if ids:
        print(f"--skip-empty leaves out {len(ids):,} of the rows: {', '.join(map(repr, ids)):.200}", file=sys.stderr)


def parse_template_options(texts: Sequence[str] | None) -> dict[str, Any]:
    options = {}
    for text in texts or ():
        key, _, value = text.partition("=")
        try:
            options[key] = json.loads(value)
        except (ValueError, RecursionError):
            raise SteerlineError(
                f"--template-option takes KEY=JSON, as in enable_thinking=true (quote a string); not {text!r:.80}"
            ) from None
    return options


def refuse_too_long(
    client: "sl.Client",
    prompts: Sequence["sl.Prompt"],
    template_options: dict[str, Any] | None = None,
    bos: bool = False,
) -> int:
    """Before any work. Returns their tokens in all."""
    from steerline.runner.checks import too_long

    tokens = client.tokenize(prompts, template_options=template_options, bos=bos)
    if ids := [str(prompt.id) for prompt, found in zip(prompts, tokens, strict=True) if found.too_long]:
        raise SteerlineError(f"{too_long(client.info(), ids)}; shorten them")
    return sum(found.count for found in tokens)


def show(
    client: "sl.Client",
    prompt: "sl.Prompt",
    positions: Sequence[Positions],
    choices: Sequence[str] = (),
    window: int | None = None,
    template_options: dict[str, Any] | None = None,
    bos: bool = False,
) -> None:
    """Prints the prompt's tokens (of its first window), with a star at the positions that are read or steered."""
    [tokens] = client.tokenize(
        [prompt], choices, window=window, pieces=True, template_options=template_options, bos=bos
    )
    count = min(tokens.count, window or tokens.count)
    marked = {at for one in positions for chosen in one.bound(tokens.spans).ranges(count) for at in chosen}
    for at in range(count):
        print(f"{'*' if at in marked else ' '} {at:4} {tokens.token_ids[at]:7} {tokens.pieces[at]!r}")
    sys.stdout.flush()
