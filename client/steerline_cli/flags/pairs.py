"""The flags that give each prompt a source, whose states go into its run."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from steerline_cli.flags.choices import ChoiceFlags
from steerline_cli.flags.prompts import PromptFlags, kept_columns
from steerline_data.errors import SteerlineError
from steerline_data.readers.formats.inputs import Input, Typed

if TYPE_CHECKING:
    from steerline.runner.block import PromptBlock

_TYPED_SOURCES = "source"  # the column that --source-prompt makes


@dataclass(frozen=True)
class SourceFlags:
    source_column: Annotated[str | None, Option(metavar="COL", help="The column of prompts to take states from.")] = (
        None
    )
    source_prompt: Annotated[
        list[str] | None, Option(metavar="TEXT", help="The prompt to take states from, for each --prompt.")
    ] = None
    source_span: Annotated[
        list[str] | None, Option(metavar="NAME=COL", help="A span's text in the source, where it is not --span's.")
    ] = None
    reverse: Annotated[bool, Option("--reverse", help="Swap each prompt with its source.")] = False

    def read_pairs(
        self,
        files: list[Path] | None,
        prompt_flags: PromptFlags,
        choice_flags: ChoiceFlags,
        keep: list[str] | None = None,
    ) -> "PromptBlock":
        """Returns every row's prompt, with its source and any choices of its own."""
        from steerline.runner.corpus import table_block
        from steerline_data.readers.prompts.labels import LabelReader
        from steerline_data.readers.prompts.reader import read_prompt_table
        from steerline_data.readers.prompts.sources import read_sources

        inputs = self._inputs(files, prompt_flags)
        form = choice_flags.format(prompt_flags.format())
        table = read_prompt_table(inputs, form)
        block = table_block(table, form, LabelReader(kept_columns(keep)), 0)
        sources = read_sources(table, form, self.source_column or _TYPED_SOURCES, self.source_span or ())
        choice_flags.check_used(block, prompt_flags.escapes)
        return block.with_sources(sources, self.reverse)

    def _inputs(self, files: list[Path] | None, prompt_flags: PromptFlags) -> list[Input]:
        """Returns the files, or else the typed prompts and sources as a table of two columns."""
        inputs = prompt_flags.inputs(files)
        prompts = prompt_flags.prompt
        sources = self.source_prompt
        if self.source_column and not prompts and not sources:
            return inputs
        if not self.source_column and prompts and sources and len(prompts) == len(sources):
            return [Typed("--prompt and --source-prompt", {"text": prompts, _TYPED_SOURCES: sources})]
        raise SteerlineError("give a file and its --source-column, or else one --source-prompt for each --prompt")
