"""What tiles and chains have in common: copying their keys and values together, and attending under a mask."""

import torch

from steerline_server.engines.torch.attention.interface import AttentionContext, Scoring


def gather(table: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """Returns `table[index]`, faster than that does."""
    return table.index_select(0, index.flatten()).view(*index.shape, *table.shape[1:])


def copied_keys_and_values(
    context: AttentionContext, slots: torch.Tensor, rows: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Takes the pool's slots, [tiles, any], and then the buffer's rows. Each result is [tiles, kv heads, keys, dim]."""
    entries = gather(context.buffer, rows)  # [tiles, rows, 2, kv heads, dim]
    if slots.numel():
        if context.window:
            # Once the window has passed a generation's token, the pool keeps only its layers of full attention, and
            # *packs* those into another token's slot. Its address is that slot plus a multiple of the count of slots,
            # and so lies past the end of a sliding layer. The window masks the token here, so any finite key may stand
            # in for it, and that other slot has one.
            slots = slots % len(context.pool)
        cached = gather(context.pool, slots).unflatten(2, context.buffer.shape[1:])
        entries = torch.cat([cached, entries], 1)
    keys, values = entries.permute(2, 0, 3, 1, 4)
    return keys, values


def masked_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, visible: torch.Tensor, scoring: Scoring
) -> torch.Tensor:
    """Returns the attention's output, in the shape of `q`.

    q:        [tiles, queries, query heads, dim]
    k and v:  [tiles, kv heads, keys, dim]
    visible:  [tiles, queries, keys]
    """
    query_count = q.shape[1]
    kv_heads = k.shape[1]
    groups = q.shape[2] // kv_heads
    # To a kv head, each of the query heads that it serves is one more query, with its row's mask. So no key is copied
    # once for each.
    grouped = (
        q.unflatten(2, (kv_heads, groups)).transpose(1, 2).flatten(2, 3)
    )  # [tiles, kv heads, queries * groups, dim]
    mask = visible[:, None, :, None].expand(-1, -1, -1, groups, -1).flatten(2, 3)  # [tiles, 1, queries * groups, keys]
    if scoring.cap or scoring.sinks is not None:
        attended = _written_out(grouped, k, v, mask, scoring, query_count)
    else:
        attended = torch.nn.functional.scaled_dot_product_attention(grouped, k, v, mask, scale=scoring.scale)
    by_group: torch.Tensor = attended.unflatten(2, (query_count, groups))
    return by_group.transpose(1, 2).flatten(2, 3)


def _written_out(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor, scoring: Scoring, query_count: int
) -> torch.Tensor:
    """Does as PyTorch's attention, which knows neither a cap nor sinks."""
    scores = (q @ k.mT).float() * scoring.scale  # [tiles, kv heads, queries * groups, keys]
    if scoring.cap:
        scores = (scores / scoring.cap).tanh() * scoring.cap
    scores = scores.masked_fill(~mask, -torch.inf)
    log_total = scores.logsumexp(-1, keepdim=True)
    if scoring.sinks is not None:
        kv_heads = k.shape[1]
        sinks = scoring.sinks.float().view(kv_heads, -1).repeat(1, query_count)  # [kv heads, queries * groups]
        log_total = log_total.logaddexp(sinks[..., None])
    weights = (scores - log_total).exp()
    return weights.to(v.dtype) @ v
