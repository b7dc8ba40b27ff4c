"""Trains a small SAE on GPT-2's own samples, to try sae_features.py with. Needs eai-sparsify."""

import sparsify
import torch

import steerline as sl

LAYER = 6
START = 50256  # the end-of-text token, after which GPT-2 begins a document

with sl.launch("openai-community/gpt2") as model:
    samples = model.complete([[START]] * 768, max_tokens=64, top_p=0.95, seed=0, ignore_eos=True)
    texts = [[START, *ids] for ids in samples["token_ids"]]
    captured = model.capture(texts, layers=[LAYER], positions="1:").to_numpy()  # [tokens, layers, hidden]
states = torch.from_numpy(captured[:, 0])

torch.manual_seed(0)
sae = sparsify.SparseCoder(states.shape[1], sparsify.SaeConfig(num_latents=1024, k=12))
sae.b_dec.data = states.mean(0)
optimiser = torch.optim.Adam(sae.parameters(), lr=2e-3)
for epoch in range(6):
    for batch in torch.randperm(len(states)).split(512):
        unexplained = sae(states[batch]).fvu
        optimiser.zero_grad()
        unexplained.backward()
        optimiser.step()
        sae.set_decoder_norm_to_unit_norm()
    print(f"Epoch {epoch}: {unexplained.item():.2f} of the last batch's variance is unexplained")
sae.save_to_disk(f"small-sae/h.{LAYER}")
