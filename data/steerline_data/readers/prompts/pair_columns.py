"""The columns of a table that make up a pair: its positive side, its negative side, and perhaps their question."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeGuard

from steerline_data.errors import SteerlineError
from steerline_data.readers.formats.cells import is_blank, is_text_or_integer
from steerline_data.readers.formats.columns import UserTable
from steerline_data.readers.formats.headers import column_name
from steerline_data.readers.formats.json_files import parse_cell
from steerline_data.readers.prompts.conversations import TextOrConversation, is_message, read_messages, texts_of
from steerline_data.readers.prompts.prompt_columns import PROMPT_COLUMNS, PromptColumns
from steerline_data.readers.prompts.prompt_format import EMPTY_ADVICE, PromptFormat

_NAMES_LIKE_A_QUESTION = ("question", "prompt", "instruction", "query", "input", "context")


class Side(NamedTuple):
    question: TextOrConversation  # empty where the answer is a whole prompt
    answer: TextOrConversation  # empty where the question is a whole conversation


class PairColumns:
    """Reads the two sides of each row."""

    def __init__(self, table: UserTable, form: PromptFormat) -> None:
        self._table = table
        self._form = form
        self._cells_by_side = _cells_by_side(table, form)
        other_columns = [name for name in table.columns if form.reads(table, name) and name not in self._cells_by_side]
        has_questions = bool(form.named_columns) or any(name in other_columns for name in PROMPT_COLUMNS)
        self._questions = PromptColumns(table, form) if has_questions else None
        self._possible_question = next((name for name in _NAMES_LIKE_A_QUESTION if name in other_columns), None)

    def is_empty(self, index: int) -> bool:
        """Tells whether the row lacks a side, or its question."""
        if self._questions is not None and self._questions.is_empty(index):
            return True
        return any(_is_empty_side(cells[index]) for cells in self._cells_by_side.values())

    def sides(self, index: int) -> list[Side]:
        """Returns the positive side and the negative one. A side without a question of its own gets the row's."""
        sides = [self._side(cells[index], name) for name, cells in self._cells_by_side.items()]
        if self._questions is None:
            if not all(side.question for side in sides):
                self._refuse_possible_question(index)
            return sides
        content = self._questions.content(index)
        if content.token_ids:
            raise SteerlineError("an answer cannot follow token ids; give the question as text or messages")
        question = content.text or content.messages
        _check_asked_once(question, sides)
        return [Side(side.question or question, side.answer) for side in sides]

    def warn_of_texts(self) -> None:
        if self._questions is not None:
            self._questions.warn_of_texts()
        for cells in self._cells_by_side.values():
            self._form.warn_of_texts(self._table, cells)

    def _side(self, cell: object, column: str) -> Side:
        if self._table.untyped:
            cell = _parsed_if_structured(cell)
        if _has_prompt_or_response(cell):
            question = self._text_or_conversation(cell.get("prompt"), f"{column}.prompt")
            answer = self._text_or_conversation(cell.get("response"), f"{column}.response")
            return Side(question, answer)
        content = self._text_or_conversation(cell, column)
        if isinstance(content, list) and texts_of(content, "user"):
            return Side(question=content, answer=[])
        return Side(question="", answer=content)

    def _text_or_conversation(self, cell: object, column: str) -> TextOrConversation:
        if cell in (None, "", []):
            raise SteerlineError(f"its {column!r} is empty; {EMPTY_ADVICE}")
        if is_text_or_integer(cell):
            return self._form.unescaped(str(cell))
        if isinstance(cell, list):
            return read_messages(cell, column)
        if is_message(cell):
            return read_messages([cell], column)
        raise SteerlineError(
            f"its {column!r} must be text, messages, or an object with a prompt and a response, not {cell!r:.60}; "
            "a dotted path names a part of it"
        )

    def _refuse_possible_question(self, index: int) -> None:
        """Refuses a column with a name such as `question` that no flag names, which would be dropped unseen."""
        column = self._possible_question
        if column is None:
            return
        flag = "--messages-column" if isinstance(self._table.rows[index][column], list) else "--text-column"
        raise SteerlineError(
            f"if the sides answer its {column!r}, give {flag} {column}; "
            f"if they are whole prompts, --ignore-column {column}"
        )


def _cells_by_side(table: UserTable, form: PromptFormat) -> dict[str, list[object]]:
    """Returns the cells of the positive column and then of the negative one, by the columns' names."""
    positive, negative = form.side_columns
    question_columns = {column_name(name) for name in form.named_columns}
    if positive == negative or positive in question_columns or negative in question_columns:
        raise SteerlineError("the question, the positive side and the negative side must be different columns")
    hint = "; name the sides with --positive-column and --negative-column"
    if not form.scored:
        hint += ", or give a --label-column or two files"
    return {name: table.column(name, hint) for name in (positive, negative)}


def _has_prompt_or_response(cell: object) -> TypeGuard[Mapping[str, object]]:
    return isinstance(cell, dict) and ("prompt" in cell or "response" in cell)


def _is_empty_side(cell: object) -> bool:
    if _has_prompt_or_response(cell):
        return is_blank(cell.get("prompt")) or is_blank(cell.get("response"))
    return is_blank(cell)


def _parsed_if_structured(cell: object) -> object:
    """Returns the messages, or the prompt and response, that a CSV cell holds as JSON; and any other cell as it is."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("[", "{")):
        return cell
    try:
        parsed = parse_cell(cell)
    except ValueError:  # it is text that begins with a bracket
        return cell
    first = parsed[0] if isinstance(parsed, list) and parsed else parsed
    has_response = isinstance(first, dict) and "response" in first
    return parsed if has_response or is_message(first) else cell


def _check_asked_once(question: TextOrConversation, sides: Sequence[Side]) -> None:
    """Refuses sides that ask something else than the row's question, or that would repeat it."""
    for side in sides:
        if side.question and not _includes(side.question, question):
            raise SteerlineError("a side has a question of its own that is not the row's; give only one of them")
    if not isinstance(question, str):
        return
    if all(isinstance(side.answer, str) and side.answer.startswith(question) for side in sides):
        raise SteerlineError(
            "both sides begin with the question, which would be read twice; "
            "to read them as whole prompts, give --ignore-column and the question's column"
        )


def _includes(side_question: TextOrConversation, row_question: TextOrConversation) -> bool:
    """Tells whether each text that the user says in the row's question stands in one of the side's."""
    side_texts = _user_texts(side_question)
    return all(any(asked in text for text in side_texts) for asked in _user_texts(row_question))


def _user_texts(question: TextOrConversation) -> list[str]:
    return [question.strip()] if isinstance(question, str) else texts_of(question, "user")
