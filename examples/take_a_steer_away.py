"""A tuned steer as a control vector and as a checkpoint, which then runs in transformers with no code of ours."""

import transformers

import steerline as sl

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
chat = [{"role": "user", "content": "How do I boil an egg?"}]

with sl.launch(MODEL) as model:
    pirate = model.tune("talks like a pirate", portable=True, out="pirate")
    print(pirate.reason)
    print(sl.export(model, pirate.steers, vectors=pirate.vectors, out="pirate.gguf"))
    print(sl.bake(model, pirate.steers, vectors=pirate.vectors, out="pirate-model"))
    replies = model.complete(
        [chat], cases={"live": pirate.steers}, vectors=pirate.vectors, max_tokens=30, temperature=0
    )

for case, text in replies.select("case", "text").rows():
    print(f"{case or 'unsteered':10} {text!r}")

baked = transformers.pipeline("text-generation", "pirate-model", dtype="float32")
[output] = baked(chat, max_new_tokens=30, do_sample=False)
print(f"{'baked':10} {output['generated_text'][-1]['content']!r}")
