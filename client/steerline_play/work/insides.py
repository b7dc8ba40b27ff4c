"""Looking inside one prompt's run: the lens, a head's attention, and patching from a second prompt."""

import asyncio
import math
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import steerline as sl
from steerline_play.work.jobs import Run
from steerline_play.work.layer_order import coarse_to_fine
from steerline_play.work.maps import Cell, Map, token_label
from steerline_play.work.recipes import Call, Recipe, printing_rows, prompt_of, row_of
from steerline_play.work.steering import Applied

View = Literal["lens", "attention", "patching"]
MOST_TOKENS = 128
_LENS_TOKENS = 5


@dataclass
class Texts:
    """The fields that are typed. A key that is pressed in one starts no work."""

    prompt: str = "The capital of Italy is"
    source: str = "The capital of France is"
    source_answer: str = ""  # an empty answer stands for the likeliest next token
    prompt_answer: str = ""


@dataclass(frozen=True)
class Request:
    view: View
    texts: Texts
    is_chat: bool
    applied: Applied
    layer: int  # of the head
    head: int

    @property
    def prompt(self) -> sl.Prompt:
        return _typed_prompt(self.texts.prompt, "prompt", is_chat=self.is_chat)

    @property
    def source(self) -> sl.Prompt:
        return _typed_prompt(self.texts.source, "second prompt", is_chat=self.is_chat)


class Picture(NamedTuple):
    map: Map
    meaning: str
    recipe: Recipe


class _Place(NamedTuple):
    layer: int
    position: int


class _Answers(NamedTuple):
    of_source: str
    of_prompt: str


async def lens(client: sl.AsyncClient, request: Request) -> Picture:
    tokens = await _token_labels(client, request.prompt)
    call = Call("capture", [[request.prompt]], {"positions": "all", "lens": _LENS_TOKENS, **request.applied.keywords()})
    results = await client.capture(*call.arguments, **call.keywords)
    cells = {}
    for row in results.scan().collect().iter_rows(named=True):
        place = _Place(row["layer"], row["position"])
        labels = [token_label(token) for token in row["top_tokens"]]
        probabilities = [math.exp(logprob) for logprob in row["top_logprobs"]]
        listed = [f"{label} {probability:.4f}" for label, probability in zip(labels, probabilities, strict=True)]
        detail = f"Layer {place.layer}, after {tokens[place.position]}:  {'   '.join(listed)}"
        cells[place] = Cell(probabilities[0], labels[0], detail)
    layers = sorted({place.layer for place in cells})
    recipe = Recipe(
        title="The lens, in logprobs. The page shows their exponentials, which are probabilities",
        call=call,
        printing=printing_rows("result.scan().collect()", "layer", "position", "top_tokens", "top_logprobs"),
        command=["dump", "-"],
        rows=[row_of(request.prompt)],
        needs_out="folder",
        show=["--rows", "--all"],
    )
    meaning = "The next token that each layer would give after each token. The shade is its probability."
    return Picture(_by_layer_and_token(cells, layers, dict(enumerate(tokens))), meaning, recipe)


async def attention(client: sl.AsyncClient, request: Request) -> Picture:
    tokens = await _token_labels(client, request.prompt)
    head = {"layers": [request.layer], "heads": [request.head], "positions": "all"}
    call = Call("attention", [[request.prompt]], head | request.applied.keywords())
    table = await client.attention(*call.arguments, **call.keywords)
    cells: list[list[Cell | None]] = []
    for position, weights in table.sort("position").select("position", "weights").rows():
        row: list[Cell | None] = [None] * len(tokens)  # a token attends to none after it
        for key, weight in enumerate(weights):
            detail = f"{tokens[position]} ({position}) attends to {tokens[key]} ({key}) with weight {weight:.4f}"
            row[key] = Cell(weight, f"{weight:.2f}", detail)
        cells.append(row)
    recipe = Recipe(
        title="The head's attention",
        call=call,
        printing=printing_rows("result", "position", "token", "weights"),
        command=["attention", "-"],
        rows=[row_of(request.prompt)],
        needs_out="folder",
        show=["--rows", "--all"],
    )
    meaning = f"Head {request.head} of layer {request.layer}. Each row has one token's weights on those up to it."
    return Picture(Map("from", "to", tokens, tokens, cells), meaning, recipe)


async def patching(client: sl.AsyncClient, request: Request, depth: int, run: Run) -> AsyncGenerator[Picture]:
    """Yields the map again whenever a few more layers are patched."""
    if request.prompt == request.source:
        raise sl.SteerlineError("the two prompts are the same; change a word in the second")
    answers = await _answers(client, request)
    prompt = replace(request.prompt, choices=[answers.of_source, answers.of_prompt])
    # An answer may take the prompt's last token into its own first, as after a final space.
    tokens = await _token_labels(client, prompt)
    source_tokens = await _token_labels(client, replace(request.source, choices=prompt.choices))
    lined_up = min(len(tokens), len(source_tokens))  # tokens, counted from the end
    keywords = {"positions": f"-{lined_up}:", **request.applied.keywords()}
    call = Call("patch", [[prompt], [request.source]], keywords)
    source_cell = list(request.source.messages) or request.source.text
    recipe = Recipe(
        title="The patching map",
        call=call,
        printing=printing_rows("sl.summary(result)", "layer", "position", "token", "effect"),
        command=["patch", "-", "--source-column", "source"],
        rows=[row_of(prompt) | {"source": source_cell}],
        needs_out="folder",
        show=["--all"],
    )
    meaning = (
        "One state at a time is taken from the second prompt. The number is how far that moves the log-odds of "
        f"{token_label(answers.of_source)} against {token_label(answers.of_prompt)}, from the prompt's own (0) to "
        "the second prompt's (1)."
    )
    if len(tokens) != len(source_tokens):
        meaning += f" The prompts differ in length, so their last {lined_up} tokens are lined up."

    columns = {position: tokens[position] for position in range(len(tokens) - lined_up, len(tokens))}
    cells: dict[_Place, Cell] = {}
    for layers in coarse_to_fine(range(depth)):
        run.report("Patching", len(cells), depth * lined_up)
        table = await client.patch(*call.arguments, **call.keywords, layers=layers)
        summary = await asyncio.to_thread(sl.summary, table)
        for row in summary.iter_rows(named=True):
            place = _Place(row["layer"], row["position"])
            cells[place] = _patched_cell(place, tokens[place.position], row["effect"], bool(row.get("within_noise")))
        yield Picture(_by_layer_and_token(cells, range(depth), columns), meaning, recipe)


def _patched_cell(place: _Place, token: str, effect: float | None, is_noise: bool) -> Cell:
    if effect is None:
        raise sl.SteerlineError("both prompts give the two answers the same odds, so a patch has no way to go")
    detail = f"Layer {place.layer}, at {token} ({place.position}): effect {effect:.4f}"
    if is_noise:
        detail += " (within rounding noise)"
    return Cell(effect, f"{effect:z.2f}", detail, is_noise)


async def _answers(client: sl.AsyncClient, request: Request) -> _Answers:
    """An answer that was not typed is the likeliest next token."""
    source_answer = request.texts.source_answer or await _next_token(client, request.source, request.applied)
    prompt_answer = request.texts.prompt_answer or await _next_token(client, request.prompt, request.applied)
    if source_answer == prompt_answer:
        raise sl.SteerlineError(
            f"both prompts' answer is {prompt_answer!r}; type two answers that tell them apart, each with its "
            "leading space"
        )
    return _Answers(of_source=source_answer, of_prompt=prompt_answer)


async def _next_token(client: sl.AsyncClient, prompt: sl.Prompt, applied: Applied) -> str:
    table = await client.complete([prompt], max_tokens=1, temperature=0, **applied.keywords())
    text: str = table["text"].item()
    if not text or "\N{REPLACEMENT CHARACTER}" in text:
        raise sl.SteerlineError("a prompt's likeliest next token is no whole text; type both answers")
    return text


async def _token_labels(client: sl.AsyncClient, prompt: sl.Prompt) -> list[str]:
    [tokens] = await client.tokenize([prompt], pieces=True)
    if tokens.too_long or tokens.count > MOST_TOKENS:
        raise sl.SteerlineError(f"a prompt is too long to inspect here, where the limit is {MOST_TOKENS} tokens")
    return [token_label(piece) for piece in tokens.pieces]


def _by_layer_and_token(cells: Mapping[_Place, Cell], layers: Sequence[int], tokens: Mapping[int, str]) -> Map:
    """Returns a map with the last layer on top. `tokens` has each column's label, by its position."""
    from_the_top = layers[::-1]
    rows = [[cells.get(_Place(layer, position)) for position in tokens] for layer in from_the_top]
    return Map("layer", "token", [str(layer) for layer in from_the_top], list(tokens.values()), rows)


def _typed_prompt(text: str, name: str, *, is_chat: bool) -> sl.Prompt:
    if not text:
        raise sl.SteerlineError(f"the {name} is empty")
    return prompt_of(text, is_chat=is_chat)
