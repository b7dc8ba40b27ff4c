"""The heads that carry the indirect object in GPT-2: which they are, what they read, and what they write."""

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
        choices = [f" {first}", f" {second}"]
        source = story.format(first, second, second)
        repeat = source.rindex(second)
        spans = {"indirect_object": first, "repeated_name": (repeat, repeat + len(second))}
        sources.append(sl.Prompt(source, choices=choices, spans=spans))
        prompts.append(sl.Prompt(story.format(first, second, first), choices=choices))

with sl.launch("openai-community/gpt2") as model:
    heads = model.patch(prompts, sources, site="heads", by="layer,head")
    first_story = slice(len(NAMES))
    stream = model.patch(prompts[first_story], sources[first_story], site="resid_pre", by="layer,position")
    on_answer = model.attention(sources, positions="last", keys="@indirect_object")
    on_repeat = model.attention(sources, positions="last", keys="@repeated_name")
    writing = model.logit_attribution(sources)

print(sl.summary(heads).sort("effect", descending=True).select("layer", "head", "effect", "low", "high"))
print(sl.summary(on_answer).sort("weight", descending=True))
print(sl.summary(on_repeat).sort("weight", descending=True))
print(sl.summary(writing).sort("effect", descending=True))
sl.plot(heads, "indirect_object_heads.png")
sl.plot(stream, "indirect_object_stream.png")
sl.plot(on_answer, "indirect_object_on_answer.png")
sl.plot(on_repeat, "indirect_object_on_repeat.png")
sl.plot(writing, "indirect_object_writing.png")
