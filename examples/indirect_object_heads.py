"""The heads that carry the indirect object in GPT-2, found by patching each in turn."""

import steerline as sl

NAMES = ["Anna", "Peter", "Laura", "David", "Emily", "Mark", "Sarah", "Tom"]
STORIES = [
    "After {} and {} reached the station, {} handed a ticket to",
    "While {} and {} were tidying the garden, {} passed a spade to",
]
prompts = []
sources = []
next_names = NAMES[1:] + NAMES[:1]
for story in STORIES:
    for first, second in zip(NAMES, next_names, strict=True):
        # The answer is the name that is not repeated: `first` in the source, and `second` in the prompt.
        sources.append(story.format(first, second, second))
        prompts.append(sl.Prompt(story.format(first, second, first), choices=[f" {first}", f" {second}"]))

with sl.launch("openai-community/gpt2") as model:
    heads = model.patch(prompts, sources, site="heads", by="layer,head")
    first_story = slice(len(NAMES))
    stream = model.patch(prompts[first_story], sources[first_story], site="resid_pre", by="layer,position")

print(sl.summary(heads).sort("effect", descending=True).select("layer", "head", "effect", "low", "high"))
sl.plot(heads, "indirect_object_heads.png")
sl.plot(stream, "indirect_object_stream.png")
