"""From a table with a positive and a negative column to pairs of prompts, or to questions with two choices."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from steerline_data.errors import SteerlineError, error_context
from steerline_data.prompt import EmptyRow, Prompt, message_text
from steerline_data.readers.formats.cells import check_characters, is_blank
from steerline_data.readers.formats.columns import UserTable
from steerline_data.readers.formats.headers import column_name
from steerline_data.readers.formats.inputs import Input
from steerline_data.readers.formats.json_files import parse_cell
from steerline_data.readers.prompts.choices import ChoiceColumns
from steerline_data.readers.prompts.conversations import Message, read_messages, texts_of
from steerline_data.readers.prompts.prompt_columns import (
    PROMPT_COLUMNS,
    PromptColumns,
    check_used,
    read_ids,
    read_prefills,
    read_spans,
)
from steerline_data.readers.prompts.prompt_format import EMPTY_ADVICE, PromptFormat
from steerline_data.readers.prompts.spacing import space_between

Part = str | list[Message]  # a question or an answer
_LIKE_A_QUESTION = ("question", "prompt", "instruction", "query", "input", "context")


class Side(NamedTuple):
    question: Part  # empty where the answer is a whole prompt
    answer: Part  # empty where the question is a whole conversation


class Content(NamedTuple):
    text: str | None
    messages: list[Message]
    prefill: Any


def read_pairs(inputs: Sequence[Input], form: PromptFormat) -> list[tuple[Prompt, Prompt] | EmptyRow]:
    """Each side is a whole prompt, or else the answer to the row's prompt."""
    [table] = replace(form, pairs=True).tables(inputs, None)
    if form.sample is not None:
        table = form.sampled(table, PairColumns(table, form).empty)
    columns = PairColumns(table, form)
    prefills = read_prefills(table, form)
    spans = read_spans(table, form)
    pairs: list[tuple[Prompt, Prompt] | EmptyRow] = []
    conversations = []
    for index, identifier in enumerate(read_ids(table, form)):
        if form.skip_empty and columns.empty[index]:
            pairs.append(EmptyRow(identifier))
            continue
        with error_context(table.where(index)):
            high, low = (_joined(side, prefills[index], form.chat) for side in columns.sides(index))
            pairs.append((form.prompt(*high, spans=spans[index]), form.prompt(*low, spans=spans[index])))
            conversations += [high.messages, low.messages]
    check_used(table, form, conversations)
    columns.warn_of_texts()
    return pairs


def is_scored_as_pairs(table: UserTable, form: PromptFormat) -> bool:
    """Tells whether the rows' choices are their two sides. Any other choices that they have come first."""
    if not form.scored or form.choice_columns or form.choice_id_columns:
        return False
    has_sides = all(form.reads(table, name) for name in form.side_columns)
    return form.names_sides or (form.pairs and has_sides and not form.reads(table, "choices"))


def read_questions(table: UserTable, form: PromptFormat) -> list[Prompt | EmptyRow]:
    """Returns each pair's question, whose choices are the two answers, spaced as `read_pairs` would append them."""
    columns = PairColumns(table, form)
    prefills = read_prefills(table, form)
    spans = read_spans(table, form)
    choice_columns = ChoiceColumns(table, form)
    prompts: list[Prompt | EmptyRow] = []
    conversations = []
    for index, identifier in enumerate(read_ids(table, form)):
        if form.skip_empty and columns.empty[index]:
            prompts.append(EmptyRow(identifier))
            continue
        with error_context(table.where(index)):
            question, answers = _question_and_answers(columns.sides(index))
            text, messages = (question, []) if isinstance(question, str) else (None, question)
            asked = form.prompt(text, messages, prefills[index], id=identifier, spans=spans[index])
            check_characters(answers)
            choices = [space_between(asked.texts[-1], answer) + answer for answer in answers]
            prompts.append(replace(asked, choices=choices, values=choice_columns.values(index)))
            conversations.append(messages)
    check_used(table, form, conversations)
    columns.warn_of_texts()
    return prompts


class PairColumns:
    """The columns of a table that make up its pairs."""

    def __init__(self, table: UserTable, form: PromptFormat) -> None:
        self._table = table
        self._form = form
        names = form.side_columns
        if names[0] == names[1] or set(names) & set(map(column_name, form.named_columns)):
            raise SteerlineError("the question, the positive side and the negative side must be different columns")
        hint = "; name the sides with --positive-column and --negative-column"
        if not form.scored:
            hint += ", or give a --label-column or two files"
        self._sides = {name: table.column(name, hint) for name in names}
        others = [name for name in table.columns if form.reads(table, name) and name not in names]
        asked = form.named_columns or set(PROMPT_COLUMNS) & set(others)
        self._questions = PromptColumns(table, form) if asked else None
        self._unnamed = next((name for name in _LIKE_A_QUESTION if name in others), None)
        self.empty = [
            any(_is_empty(cells[index]) for cells in self._sides.values())
            or bool(self._questions and self._questions.is_empty(index))
            for index in range(len(table.rows))
        ]

    def warn_of_texts(self) -> None:
        if self._questions:
            self._form.warn_of_texts(self._table, self._questions.texts)
        for cells in self._sides.values():
            self._form.warn_of_texts(self._table, cells)

    def sides(self, index: int) -> list[Side]:
        """The question and the answer of each side."""
        sides = [self._side(cells[index], name) for name, cells in self._sides.items()]
        if self._questions is None:
            if self._unnamed and not all(own for own, _ in sides):
                is_list = isinstance(self._table.rows[index][self._unnamed], list)
                flag = "--messages-column" if is_list else "--text-column"
                raise SteerlineError(
                    f"if the sides answer its {self._unnamed!r}, give {flag} {self._unnamed}; "
                    f"if they are whole prompts, --ignore-column {self._unnamed}"
                )
            return sides
        text, messages, token_ids = self._questions.content(index)
        if token_ids:
            raise SteerlineError("an answer cannot follow token ids; give the question as text or messages")
        question: Part = text or messages
        for own, _ in sides:
            if own and not all(any(asked in turn for turn in _asked(own)) for asked in _asked(question)):
                raise SteerlineError("a side has a question of its own that is not the row's; give only one of them")
        if text and all(isinstance(answer, str) and answer.startswith(text) for _, answer in sides):
            raise SteerlineError(
                "both sides begin with the question, which would be read twice; "
                "to read them as whole prompts, give --ignore-column and the question's column"
            )
        return [Side(own or question, answer) for own, answer in sides]

    def _side(self, cell: Any, name: str) -> Side:
        if self._table.untyped:
            cell = _structured(cell)
        if isinstance(cell, dict) and cell.keys() & {"prompt", "response"}:
            question = _part(self._form.text(cell.get("prompt")), f"{name}.prompt")
            return Side(question, _part(self._form.text(cell.get("response")), f"{name}.response"))
        part = _part(self._form.text(cell), name)
        return Side(part, []) if isinstance(part, list) and texts_of(part, "user") else Side("", part)


def _is_empty(side: object) -> bool:
    if isinstance(side, dict) and side.keys() & {"prompt", "response"}:
        return is_blank(side.get("prompt")) or is_blank(side.get("response"))
    return is_blank(side)


def _structured(cell: Any) -> Any:
    """Returns the messages, or the prompt and response, that a CSV cell holds as JSON; and any other cell as it is."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with suppress(ValueError):  # then it is text that begins with a bracket
            parsed = parse_cell(cell)
            first = parsed[0] if parsed and isinstance(parsed, list) else parsed
            if isinstance(first, dict) and first.keys() & {"role", "from", "response"}:
                return parsed
    return cell


def _part(cell: Any, name: str) -> Part:
    if cell is None or cell in ("", []):
        raise SteerlineError(f"its {name!r} is empty; {EMPTY_ADVICE}")
    if type(cell) in (str, int):
        return str(cell)
    if isinstance(cell, list) or (isinstance(cell, dict) and cell.keys() & {"role", "from"}):
        return read_messages(cell if isinstance(cell, list) else [cell], name)
    raise SteerlineError(
        f"its {name!r} must be text, messages, or an object with a prompt and a response, not {cell!r:.60}; "
        "a dotted path names a part of it"
    )


def _asked(question: Part) -> list[str]:
    return [question.strip()] if isinstance(question, str) else texts_of(question, "user")


def _joined(side: Side, prefill: Any, chat: bool) -> Content:
    """Returns a side's question and answer as one prompt."""
    question, answer = side
    if isinstance(answer, list):
        return Content(None, [*_as_turns(question), *answer], prefill)
    if not question:
        return Content(answer, [], prefill)
    if isinstance(question, str) and not chat:
        return Content(question + space_between(question, answer) + answer, [], prefill)
    # As a prefill, the answer keeps its own spaces and is the last thing read: a template would trim it and close it.
    if isinstance(prefill, str):
        prefill += space_between(prefill, answer) + answer
    return Content(question, [], prefill) if isinstance(question, str) else Content(None, question, prefill)


def _as_turns(question: Part) -> list[Message]:
    if isinstance(question, list):
        return question
    return [{"role": "user", "content": question}] if question else []


def _question_and_answers(sides: Sequence[Side]) -> tuple[Part, list[str]]:
    """Returns the question that both sides ask, and the answer of each."""
    questions, answers = zip(*map(_parted, sides), strict=True)
    if not all(questions):
        raise SteerlineError(
            "its sides are whole prompts, so there is no question to score them after; give the question a column "
            "named text or, to score one side on --choices, name that side with --text-column"
        )
    if questions[0] != questions[1]:
        raise SteerlineError(
            "its sides ask different questions, so their answers are not the choices of one; to score one side's "
            "question on --choices, name it with --text-column or --messages-column"
        )
    return questions[0], list(answers)


def _parted(side: Side) -> tuple[Part, str]:
    """Returns a side's question, and its answer as text. A conversation's answer is its last turn."""
    if isinstance(side.answer, str):
        return side.question, side.answer
    *earlier, last = Prompt(messages=[*_as_turns(side.question), *side.answer]).messages
    if last["role"] != "assistant" or last.get("tool_calls") or not message_text(last):
        raise SteerlineError("to be scored, each side's conversation must end with an answer in text by the assistant")
    return [dict(turn) for turn in earlier], message_text(last)
