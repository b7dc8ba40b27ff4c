"""16 concurrent generations with 16 steers through gRPC, beside transformers' `generate` with a hook, one by one."""

import argparse
import asyncio
import statistics
import time

import numpy as np
import torch
import transformers

import steerline as sl
from workloads import directions, story_prompts

REQUESTS, TOKENS, MONITORS, ALPHA = 16, 64, 8, 0.1
PEER_SAMPLE = 2  # requests that run one after another each take the same time


@torch.inference_mode()
def hooked_rate(model, tokenizer, prompts, steers, vectors):
    start = time.perf_counter()
    for prompt, steer in zip(prompts, steers, strict=False):
        [layer] = steer.layers
        unit = torch.tensor(vectors[steer.vector][layer] / np.linalg.norm(vectors[steer.vector][layer]))

        def hook(module, args, h, unit=unit):
            return (h + ALPHA * h.float().norm(dim=-1, keepdim=True) * unit).to(h.dtype)

        with model.model.layers[layer].register_forward_hook(hook):
            inputs = tokenizer(prompt, return_tensors="pt")
            model.generate(**inputs, do_sample=False, max_new_tokens=TOKENS, min_new_tokens=TOKENS)
    return len(prompts) * TOKENS / (time.perf_counter() - start)


async def served_rate(client, prompts, steers, vectors, monitors):
    async def one(prompt, steer):
        asked = {"max_tokens": TOKENS, "temperature": 0, "ignore_eos": True}
        return [t async for t in client.generate(prompt, steers=[steer], monitors=monitors, vectors=vectors, **asked)]

    start = time.perf_counter()
    done = await asyncio.gather(*map(one, prompts, steers))
    return sum(map(len, done)) / (time.perf_counter() - start)


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float32"])
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype)
    rates = {"hooks": [], "steerline": [], "monitored": []}
    async with await sl.AsyncClient.launch(args.model, dtype=args.dtype, device="cpu") as client:
        info = await client.info()
        vectors = sl.Vectors(directions(info.layers, info.hidden, REQUESTS))
        steers = [sl.Steer(name, [4 + index], alpha=ALPHA, scale="relative") for index, name in enumerate(vectors)]
        monitors = [sl.Monitor(f"v{index}", 3 * index + 2) for index in range(MONITORS)]
        for seed in range(args.rounds + 1):  # the first round warms up
            rates["hooks"].append(hooked_rate(model, tokenizer, story_prompts(PEER_SAMPLE, seed), steers, vectors))
            turns = [("steerline", []), ("monitored", monitors)]
            for turn, (name, watching) in enumerate(turns[:: 1 if seed % 2 else -1]):
                prompts = story_prompts(REQUESTS, 100 + 2 * seed + turn)
                rates[name].append(await served_rate(client, prompts, steers, vectors, watching))

    medians = {name: statistics.median(each[1:]) for name, each in rates.items()}
    for name, each in rates.items():
        print(f"{name:10} {medians[name]:7.1f} tokens/s ({min(each[1:]):.1f} to {max(each[1:]):.1f})")
    print(f"ratio {medians['steerline'] / medians['hooks']:.1f}x")
    print(f"{MONITORS} monitors cost {1 - medians['monitored'] / medians['steerline']:.1%}")


if __name__ == "__main__":
    asyncio.run(main())
