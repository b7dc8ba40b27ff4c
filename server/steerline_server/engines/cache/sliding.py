"""How a long generation gives back the room of the tokens that a sliding window has passed.

Only a model's layers of full attention still need such a token. So its keys and values for those layers are *packed*
into the slot of an earlier passed token, over that one's sliding layers, and its own slot is freed. With one layer of
full attention to three sliding ones, four passed tokens share a slot. Here is whose *full-attention* keys and values
each of its layers then holds:

    layer     full        sliding     sliding     sliding
    slot 7    token 100   token 101   token 102   token 103
    part      0           1           2           3

A layer of full attention then finds a token at the *address* `part * capacity + slot`, where `capacity` is the pool's
count of slots. The address of a token that is not packed is just its slot.

A packed token is of no use to any other call. So the prompt and the answer's first window stay whole, for others to
find, and only the tokens after those are *private* to the generation, and packed.
"""

import math
from typing import NamedTuple

from steerline_server.engines.generation import Generation

# A step takes a slot for its token, runs, and only then packs. It packs the tokens that are more than a window before
# its own. So with a window of 4, the step of token 10 takes its slot while tokens 5 to 9 are whole, and then packs 5.
# That is six whole tokens at once, the window and this many more.
_UNPACKED_BEYOND_WINDOW = 2


class SlidingWindow(NamedTuple):
    size: int  # in tokens
    # When packed: the model's layers over its layers of full attention, rounded down. It is 0 if every layer slides,
    # since nothing of a passed token is then needed.
    tokens_per_slot: int

    def first_private(self, generation: Generation, known_tokens: int) -> int:
        """Returns the position from which a generation's tokens are private, or one past them all if none is.

        The tokens that are known when it is admitted are computed as a prompt is, and so are never private.
        """
        length = generation.longest  # the most tokens that it can come to hold, with its prompt
        position = max(len(generation.prompt) + self.size, known_tokens)
        packing_saves_room = self.most_slots(length, first_private=position) < length
        return position if packing_saves_room else length

    def most_slots(self, length: int, first_private: int) -> int:
        """Counts the most slots that a generation holds at once, until `length` tokens have keys and values."""
        passed = max(length - first_private - self.size - _UNPACKED_BEYOND_WINDOW, 0)
        whole = length - passed
        if self.tokens_per_slot == 0:
            return whole
        return whole + math.ceil(passed / self.tokens_per_slot)
