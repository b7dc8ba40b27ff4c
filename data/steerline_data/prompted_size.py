"""How much text a call's system prompts make of its prompts. The server limits it, and the SDK splits a job to fit."""

import json

from steerline_data.prompt import Prompt
from steerline_data.specs import CasesSpec, choices_of

MOST_PROMPTED_BYTES = 8 << 20  # in one call, which holds the tokens of all of them at once


class PromptedSize:
    """Each case with a system prompt runs its own copy of a chat, with the call's choices and template options."""

    def __init__(self, spec: CasesSpec) -> None:
        systems = [case.system for case in spec.cases.prompted]
        self._runs = len(systems)
        self._system_bytes = _json_bytes(systems)
        self._call_bytes = _json_bytes([choices_of(spec), spec.template_options])

    def of(self, prompt: Prompt) -> int:
        """Returns the bytes of the prompt's runs under all the system prompts."""
        if not self._runs:
            return 0
        own_bytes = _json_bytes([prompt.messages, prompt.prefill or "", prompt.choices])
        return self._system_bytes + self._runs * (self._call_bytes + own_bytes)


def _json_bytes(value: object) -> int:
    return len(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
