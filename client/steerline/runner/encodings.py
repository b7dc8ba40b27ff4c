"""The tokens that a task's check brought back. Its run sends them in place of the text, to whichever replica."""

from collections.abc import Mapping

from steerline.runner.block import PromptBlock
from steerline.v1 import steerline_pb2 as pb
from steerline_data.specs import Spec

# Tokens are smaller than their text, but a prompt's encoding also holds its chat template and the call's choices.
_SPARE_BYTES = 64 << 20


class Encodings:
    """Holds each row's tokens, packed, in no more bytes than the prompts take and `_SPARE_BYTES`.

    A row that has none is sent as text, and the server tokenises it again.
    """

    def __init__(self, spec: Spec, block: PromptBlock, packed: Mapping[int, bytes] | None = None) -> None:
        """`packed` is what `of_rows` gave for these prompts and this spec, perhaps in another process."""
        self._spec = spec
        self._block = block
        self._packed: dict[int, bytes] = dict(packed or {})  # by row: a pb.Prompt with only its own and its source's
        self._room = _SPARE_BYTES

    def are_for(self, spec: Spec, block: PromptBlock) -> bool:
        return spec is self._spec and block is self._block

    def keep(self, row: int, prompt: pb.Prompt, tokens: pb.Tokens) -> None:
        """Takes what Tokenize said of `prompt`. It gives no encoding where its reply is full, or it is older."""
        self._room += prompt.ByteSize()
        if not tokens.HasField("encoding"):
            return
        encoded = pb.Prompt(encoding=tokens.encoding)
        if prompt.HasField("source"):
            if not tokens.source.HasField("encoding"):
                return
            encoded.source.encoding.CopyFrom(tokens.source.encoding)
        packed = encoded.SerializeToString()
        if len(packed) <= self._room:
            self._packed[row] = packed
            self._room -= len(packed)

    def of_rows(self, rows: range) -> dict[int, bytes]:
        return {row: self._packed[row] for row in rows if row in self._packed}

    def get(self, row: int) -> bytes | None:
        return self._packed.get(row)
