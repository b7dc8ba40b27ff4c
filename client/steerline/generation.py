"""What `Client.generate` returns."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from types import TracebackType
from typing import Self

from steerline_data.errors import SteerlineError
from steerline_data.generating import Monitor, Token


class Generation(Generator[Token]):
    """A generator of tokens that remembers them. Closing it or dropping it cancels the rest.

    `tokens` and `text` are what has come so far, and `finish()` waits for the rest. As a notebook cell's value it runs
    to its end, and shows the tokens shaded by the first monitor's reading.
    """

    def __init__(self, tokens: Iterable[Token], monitors: Sequence[Monitor] = ()) -> None:
        """An iterator is read only on demand, and a list is there at once. `monitors` name the readings."""
        if not isinstance(tokens, Iterable):
            raise SteerlineError(
                f"give a list of tokens, not {type(tokens).__name__}; of an AsyncClient's stream, "
                "`[token async for token in stream]`"
            )
        self.monitors = monitors
        self.tokens: list[Token] = []
        self._is_streamed = isinstance(tokens, Iterator)
        if not self._is_streamed:
            tokens = list(tokens)
            self.tokens = tokens
        if others := [token for token in self.tokens if not isinstance(token, Token)]:
            raise SteerlineError(f"a generation is made of `Token`s, not of {type(others[0]).__name__}")
        self._stream = tokens if isinstance(tokens, Generator) else _each(tokens)
        self._failure: Exception | None = None

    @property
    def text(self) -> str:
        """The text so far. With several samples it is the first one's, and `texts` has them all."""
        return self.texts[0]

    @property
    def texts(self) -> list[str]:
        """Each sample's text so far, by its number."""
        samples = 1 + max((token.sample for token in self.tokens), default=0)
        return ["".join(token.text for token in self.tokens if token.sample == sample) for sample in range(samples)]

    def finish(self) -> Self:
        """Reads the tokens that are still to come."""
        for _ in self:
            pass
        return self

    def send(self, value: None, /) -> Token:
        token = self._stream.send(value)
        if self._is_streamed:
            self.tokens.append(token)
        return token

    def throw(
        self, error: type[BaseException] | BaseException, value: object = None, trace: TracebackType | None = None, /
    ) -> Token:
        """Ends the stream with this error. `Generator` makes `close` of it."""
        self._stream.close()
        return super().throw(error, value, trace)  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return f"Generation({len(self.tokens)} tokens so far)"

    def _repr_html_(self) -> str:
        from steerline_data.overviews.of_tokens import tokens_html

        try:
            self.finish()
        except Exception as error:
            self._failure = error  # kept, since the stream raises it only once
        return tokens_html(self.tokens, self.monitors if self.tokens else (), self._failure)


def _each(tokens: Iterable[Token]) -> Generator[Token]:
    yield from tokens
