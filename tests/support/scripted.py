"""A tiny model that thinks, calls two tools, and answers once it has their results.

Its blocks add nothing, so each token depends on the one before it alone. Each piece of a script is a token of its own.
"""

from itertools import pairwise

import torch
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from support import tiny

_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Tells it.", "parameters": _PARAMETERS}}]
REASONING = "I should look."
CALLS = [("weather", {"city": "Tromsø"}), ("weather", {"city": "Oslo"})]
ANSWER = "It rains in both."

# It writes a call as JSON in <tool_call>, as many families do. Its last token tells the model which script to follow.
CHAT_TEMPLATE = (
    "{% if tools %}[tools] {{ tools | tojson }}</s>{% endif %}"
    "{% for m in messages %}[{{ m.role }}]{{ '\n' }}"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}</s>"
    "{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n{{ '\t' if messages[-1].role == 'tool' }}{% endif %}"
)
_FIRST_CALL = ["<tool_call>", '\n{"name": "weather", ', '"arguments": {"city": "Tromsø"}}\n', "</tool_call>"]
_SECOND_CALL = ["\n<tool", '_call>\n{"name": "weather", "arguments":', ' {"city": "Oslo"}}\n</tool', "_call> "]
_SCRIPTS = [
    ["\n", "<think>", "\nI should", " look.\n", "</think>", "\n\n", *_FIRST_CALL, *_SECOND_CALL, "</s>"],
    ["\t", "It rains", " in both.", "</s>"],
]
PIECES = list(dict.fromkeys(piece for script in _SCRIPTS for piece in script))  # each sets one dimension of the stream


def save(folder):
    """Saves the model and its tokenizer, and returns the folder."""
    tiny.save("llama", folder, max_position_embeddings=4096)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    # A byte-level decoder reads each character of a token's name as a byte.
    alphabet = bytes_to_unicode()
    names = {piece: "".join(alphabet[byte] for byte in piece.encode()) for piece in PIECES}
    tokenizer.add_tokens([name for name in names.values() if name not in tokenizer.get_vocab()])
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)
    ids = {piece: tokenizer.convert_tokens_to_ids(name) for piece, name in names.items()}

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        for weight in model.parameters():
            weight.zero_()
        model.model.norm.weight.fill_(1)
        for script in _SCRIPTS:
            for piece, following in pairwise(script):
                dimension = PIECES.index(piece)
                model.model.embed_tokens.weight[ids[piece], dimension] = 1
                model.lm_head.weight[ids[following], dimension] = 5
    model.save_pretrained(folder)
    return folder
