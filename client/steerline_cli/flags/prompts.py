"""The flags that say how to read PROMPTS."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from steerline_data.errors import SteerlineError
from steerline_data.readers.formats.inputs import Input, Typed

if TYPE_CHECKING:
    from pydantic import JsonValue

    from steerline.runner.corpus import Corpus
    from steerline_data.readers.prompts.prompt_format import PromptFormat

PromptPaths = Annotated[
    list[Path] | None,
    Argument(
        metavar="PROMPTS",
        help="Files or globs: CSV, TSV, JSON, JSON Lines or plain lines (also as .gz or .zst), .xlsx, Parquet, Arrow. "
        "- is standard input. Or what generate wrote.",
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
TemplateOptionTexts = Annotated[
    list[str] | None,
    Option(metavar="KEY=JSON", help="For the chat template, such as enable_thinking=true. May be repeated."),
]
_Bos = Annotated[bool, Option("--bos", help="Lead each text with the model's start token, unless it has one.")]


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
    template_option: TemplateOptionTexts = None
    bos: _Bos = False

    @property
    def template_options(self) -> dict[str, "JsonValue"]:
        return parse_template_options(self.template_option)

    def format(self) -> "PromptFormat":
        """Returns those of the flags that say how to read a table."""
        from steerline_data.readers.prompts.prompt_format import PromptFormat

        return PromptFormat(
            encoding=self.encoding,
            stdin_format=self.stdin_format,
            escapes=self.escapes,
            field=self.field,
            text_column=self.text_column,
            messages_column=self.messages_column,
            template=self.template,
            id_column=self.id_column,
            ignore_column=self.ignore_column or (),
            span=self.span or (),
            skip_empty=self.skip_empty,
            sample=self.sample,
            sample_seed=self.sample_seed,
            chat=self.chat,
            system=self.system,
            prefill=self.prefill,
        )

    def inputs(self, files: Sequence[Path] | None) -> list[Input]:
        """Returns the files, or else the texts of --prompt as a table."""
        if files and not self.prompt:
            return list(files)
        if self.prompt and not files:
            return [Typed("--prompt", {"text": self.prompt})]
        raise SteerlineError("give either PROMPTS, which is files or - for standard input, or --prompt TEXT")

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
    from steerline.runner.corpus import Corpus, PromptFiles

    return Corpus(PromptFiles(inputs, form, kept_columns(keep)), folder)


def kept_columns(keep: Sequence[str] | None) -> list[str]:
    """Returns the columns that every --keep names."""
    from steerline_data.readers.formats.cells import split_row

    return [column for text in keep or () for column in split_row(text)]


def parse_template_options(texts: Sequence[str] | None) -> dict[str, "JsonValue"]:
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
