"""The flags that say what to score after each prompt."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated

from typer import Option

from steerline_cli.flags.options import parse_numbers
from steerline_data.errors import SteerlineError

if TYPE_CHECKING:
    from steerline.runner.block import PromptBlock
    from steerline_data.readers.prompts.prompt_format import PromptFormat


@dataclass(frozen=True)
class SideFlags:
    positive_column: Annotated[
        str | None, Option(help="In a file of pairs, the positive answer or prompt. Default: positive.")
    ] = None
    negative_column: Annotated[str | None, Option(help="The same for the negative side. Default: negative.")] = None

    def format(self, form: "PromptFormat") -> "PromptFormat":
        """Returns `form`, set to read a pair's two sides from these columns."""
        return replace(form, positive_column=self.positive_column, negative_column=self.negative_column)


@dataclass(frozen=True)
class ChoiceFlags:
    choices: Annotated[str, Option(help="One CSV row, spaces kept: ' Yes, No'. Rows may have their own.")] = ""
    choice_columns: Annotated[
        str, Option(metavar="COLS", help="The columns that hold each row's choices, such as right,wrong.")
    ] = ""
    choice_id_columns: Annotated[str, Option(metavar="COLS", help="The same, for columns of token ids.")] = ""
    values: Annotated[str, Option(help="A number for each choice, for `expected`.")] = ""

    def parse_choices(self, escapes: bool) -> list[str]:
        from steerline_data.readers.formats.cells import split_row
        from steerline_data.readers.prompts.escapes import unescape

        texts = split_row(self.choices)
        return [unescape(text) for text in texts] if escapes else texts

    def parse_values(self) -> list[float]:
        return parse_numbers(self.values, "--values")

    def format(self, form: "PromptFormat", side_flags: SideFlags | None = None) -> "PromptFormat":
        """Returns `form`, set to read each row's choices. A command that has `side_flags` takes a file of pairs too."""
        from steerline_data.readers.formats.cells import split_row

        if side_flags:
            form = replace(side_flags.format(form), pairs=not self.choices)
        if self.choices and (self.choice_columns or self.choice_id_columns or form.names_sides):
            raise SteerlineError("the columns that you name give each row its choices, so leave --choices out")
        return replace(
            form,
            scored=True,
            choice_columns=split_row(self.choice_columns),
            choice_id_columns=split_row(self.choice_id_columns),
        )

    def check_used(self, block: "PromptBlock", escapes: bool) -> None:
        """Refuses --choices or --values if every row of the block has its own, so that none would use the flag."""
        from steerline_data.readers.prompts.choices import check_choices_used

        check_choices_used(block.listed(), self.parse_choices(escapes), self.parse_values())
