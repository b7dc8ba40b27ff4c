"""A last-token sweep through gRPC, beside batched transformers with a forward hook, in the same run."""

import argparse
import statistics
import time

import numpy as np
import torch
import transformers

import steerline as sl
from workloads import CHOICES, directions, rating_prompts

PROMPTS, ALPHAS, VECTORS = 24, (-0.15, 0.15), 4


class Hooks:
    """All prompts in one left-padded batch for each steer, with logits for the last token only."""

    def __init__(self, name: str, dtype: torch.dtype) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        self.choices = self.tokenizer.convert_tokens_to_ids(CHOICES)

    @torch.inference_mode()
    def score(self, prompts: list[str], row: np.ndarray, layer: int, alpha: float) -> np.ndarray:
        def hook(module: object, args: object, h: torch.Tensor) -> None:
            last = h[:, -1].float()
            h[:, -1] = last + alpha * last.norm(dim=-1, keepdim=True) * torch.tensor(row / np.linalg.norm(row))

        batch = self.tokenizer(prompts, padding=True, return_tensors="pt")
        positions = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
        with self.model.model.layers[layer].register_forward_hook(hook):
            logits = self.model(**batch, position_ids=positions, use_cache=False, logits_to_keep=1).logits
        return logits[:, -1, self.choices].float().softmax(-1).numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    hooks, exact = Hooks(args.model, torch.bfloat16), Hooks(args.model, torch.float32)
    rates, errors = {"steerline": [], "hooks": []}, {"steerline": [], "hooks": []}
    with sl.launch(args.model, dtype="bfloat16", device="cpu") as client:
        info = client.info()
        vectors = sl.Vectors(directions(info.layers, info.hidden, VECTORS))
        for seed in range(args.rounds + 1):  # the first round warms up
            prompts = rating_prompts(PROMPTS, seed)
            start = time.perf_counter()
            table = client.sweep(prompts, CHOICES, vectors, alphas=ALPHAS, scale="relative", positions="last")
            ours = table["vector"].count() / (time.perf_counter() - start)
            # A hooked pass costs the same for every steer, so one cell of the grid stands for all.
            layer = seed * 5 % info.layers
            start = time.perf_counter()
            hooked = hooks.score(prompts, vectors["v0"][layer], layer, ALPHAS[1])
            theirs = PROMPTS / (time.perf_counter() - start)
            if seed:
                truth = exact.score(prompts, vectors["v0"][layer], layer, ALPHAS[1])
                cell = np.array(table.filter(vector="v0", layer=layer, alpha=ALPHAS[1])["probs"].to_list())
                for name, rate, probs in (("steerline", ours, cell), ("hooks", theirs, hooked)):
                    rates[name].append(rate)
                    errors[name].append(probs - truth)
        tokens = statistics.mean(one.count for one in client.tokenize(prompts))

    print(f"{PROMPTS} prompts of {tokens:.0f} tokens, {info.layers} layers x {VECTORS * len(ALPHAS)} steers")
    rms = {name: float(np.sqrt(np.mean(np.square(each)))) for name, each in errors.items()}
    for name, each in rates.items():
        spread = f"{statistics.median(each):8.1f} scores/s ({min(each):.1f} to {max(each):.1f})"
        print(f"{name:10} {spread}, RMS error of probs against float32 {rms[name]:.4f}")
    print(f"ratio {statistics.median(rates['steerline']) / statistics.median(rates['hooks']):.0f}x")
    if rms["steerline"] > 1.5 * rms["hooks"]:
        raise SystemExit("the answers disagree: our error is over 1.5 times that of transformers")


if __name__ == "__main__":
    main()
