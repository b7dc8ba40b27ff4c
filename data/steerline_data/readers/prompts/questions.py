"""From a table of pairs to questions, each of which has its two answers as its choices."""

from dataclasses import replace

from steerline_data.errors import SteerlineError
from steerline_data.prompt import EmptyRow, Prompt, message_text
from steerline_data.readers.formats.cells import check_characters
from steerline_data.readers.formats.columns import UserTable
from steerline_data.readers.prompts.choices import ChoiceColumns
from steerline_data.readers.prompts.conversations import TextOrConversation, as_conversation
from steerline_data.readers.prompts.pair_columns import PairColumns, Side
from steerline_data.readers.prompts.prompt_format import PromptFormat
from steerline_data.readers.prompts.rows import CommonCells, ConvertedRow, read_rows
from steerline_data.readers.prompts.spacing import space_between


def is_scored_as_pairs(table: UserTable, form: PromptFormat) -> bool:
    """Tells whether the rows' choices are their two sides. Any other choices that they have come first."""
    if not form.scored or form.choice_columns or form.choice_id_columns:
        return False
    if form.names_sides:
        return True
    has_sides = all(form.reads(table, name) for name in form.side_columns)
    return form.pairs and has_sides and not form.reads(table, "choices")


def read_questions(table: UserTable, form: PromptFormat) -> list[Prompt | EmptyRow]:
    """Returns each pair's question, whose choices are the two answers, spaced as `read_pairs` would append them."""
    columns = PairColumns(table, form)
    choice_columns = ChoiceColumns(table, form)

    def convert(row: CommonCells) -> ConvertedRow[Prompt]:
        positive, negative = columns.sides(row.index)
        question, answers = _question_and_answers(positive, negative)
        text = question if isinstance(question, str) else None
        messages = question if isinstance(question, list) else []
        asked = form.prompt(text, messages, prefill=row.prefill, id=row.id, spans=row.spans)
        check_characters(answers)
        choices = [space_between(asked.texts[-1], answer) + answer for answer in answers]
        prompt = replace(asked, choices=choices, values=choice_columns.values(row.index))
        return ConvertedRow(prompt, [messages])

    prompts = read_rows(table, form, columns.is_empty, convert)
    columns.warn_of_texts()
    return prompts


def _question_and_answers(positive: Side, negative: Side) -> tuple[TextOrConversation, list[str]]:
    """Returns the question that both sides ask, and the answer of each."""
    positive_question, positive_answer = _with_answer_as_text(positive)
    negative_question, negative_answer = _with_answer_as_text(negative)
    if not positive_question or not negative_question:
        raise SteerlineError(
            "its sides are whole prompts, so there is no question to score them after; give the question a column "
            "named text or, to score one side on --choices, name that side with --text-column"
        )
    if positive_question != negative_question:
        raise SteerlineError(
            "its sides ask different questions, so their answers are not the choices of one; to score one side's "
            "question on --choices, name it with --text-column or --messages-column"
        )
    return positive_question, [positive_answer, negative_answer]


def _with_answer_as_text(side: Side) -> tuple[TextOrConversation, str]:
    """Returns a side's question and its answer. A conversation's answer is its last turn."""
    if isinstance(side.answer, str):
        return side.question, side.answer
    checked = Prompt(messages=[*as_conversation(side.question), *side.answer])
    *earlier, last = checked.messages
    if last["role"] != "assistant" or last.get("tool_calls") or not message_text(last):
        raise SteerlineError("to be scored, each side's conversation must end with an answer in text by the assistant")
    return earlier, message_text(last)
