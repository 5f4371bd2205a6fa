"""Fine-tunes SmolLM2-135M-Instruct on six forward kernels. Nothing here has a backward: Ferrion derives them.

    python finetune_smollm2.py            20 steps beside eager PyTorch, whose losses it must repeat
    python finetune_smollm2.py --time     the time and memory of both passes, beside eager and torch.compile

It needs `transformers`, which downloads the model. `main` trains a tiny one of the same kind.
"""

import argparse
import copy
import functools
import statistics
import time

import ferrion
import ferrion.language as hl
import torch
import torch.nn.functional as F

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONVERSATIONS = [
    ("What is a tile?", "A tile is the stretch of a range that one iteration of a kernel's loop covers."),
    ("Who writes the backward pass?", "The compiler derives it from the forward kernel, and tunes it."),
    ("What is a block?", "A block is a small tensor that device code holds in registers or in cache."),
    ("When is a kernel tuned?", "Its first call tries several configs, and the cache keeps the fastest."),
]


@ferrion.kernel
def rms_norm(x: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    rows = x.view(-1, x.size(-1))
    out = torch.empty_like(rows)
    for t in hl.tile(rows.size(0)):
        values = rows[t, :].float()
        out[t, :] = values * torch.rsqrt(values.square().mean(1, keepdim=True) + epsilon) * weight[None, :]
    return out.view(x.shape)


@ferrion.kernel
def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """`x` is [batch, position, head, width], and the angles are [position, width / 2]."""
    half, out = hl.specialize(x.size(3) // 2), torch.empty_like(x)
    for batch, t, head in hl.tile(x.shape[:3], block_size=[1, None, 1]):
        b, h = batch.begin, head.begin
        first, second = x[b, t, h, :half].float(), x[b, t, h, half:].float()
        out[b, t, h, :half] = first * cos[t, :] - second * sin[t, :]
        out[b, t, h, half:] = second * cos[t, :] + first * sin[t, :]
    return out


@ferrion.kernel
def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """Causal, on [batch, position, head, width]. Several heads of queries share one of keys and values."""
    group, width = hl.specialize(q.size(2) // k.size(2)), hl.specialize(q.size(3))
    out = torch.empty_like(q)
    for batch, head, rows in hl.tile([q.size(0), q.size(2), q.size(1)], block_size=[1, 1, None]):
        b, h = batch.begin, head.begin
        peak, total, mixed = hl.full([rows], -torch.inf), hl.zeros([rows]), hl.zeros([rows, width])
        queries = q[b, rows, h, :]
        for keys in hl.tile(rows.end):
            scores = hl.dot(queries, k[b, keys, h // group, :].T) * width**-0.5
            scores = torch.where(rows.index[:, None] >= keys.index[None, :], scores, -torch.inf)
            higher = torch.maximum(peak, scores.amax(1))
            shares, decay = torch.exp(scores - higher[:, None]), torch.exp(peak - higher)
            peak, total = higher, total * decay + shares.sum(1)
            mixed = hl.dot(shares.to(v.dtype), v[b, keys, h // group, :], acc=mixed * decay[:, None])
        out[b, rows, h, :] = mixed / total[:, None]
    return out


@ferrion.kernel
def gated(x: torch.Tensor, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """The two products of the MLP's first half, with its activation."""
    rows = x.view(-1, x.size(-1))
    out = rows.new_empty(rows.size(0), gate.size(0))
    for i, j in hl.tile(out.size()):
        opening, value = hl.zeros([i, j]), hl.zeros([i, j])
        for k in hl.tile(rows.size(1)):
            opening = hl.dot(rows[i, k], gate[j, k].T, acc=opening)
            value = hl.dot(rows[i, k], up[j, k].T, acc=value)
        out[i, j] = F.silu(opening) * value
    return out.view(*x.shape[:-1], -1)


@ferrion.kernel
def linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    rows = x.view(-1, x.size(-1))
    out = rows.new_empty(rows.size(0), weight.size(0))
    for i, j in hl.tile(out.size()):
        total = hl.zeros([i, j])
        for k in hl.tile(rows.size(1)):
            total = hl.dot(rows[i, k], weight[j, k].T, acc=total)
        out[i, j] = total
    return out.view(*x.shape[:-1], -1)


@ferrion.kernel
def cross_entropy(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    losses = logits.new_empty(logits.size(0), dtype=torch.float32)
    for rows in hl.tile(logits.size(0)):
        peak, total, picked = hl.full([rows], -torch.inf), hl.zeros([rows]), hl.zeros([rows])
        for words in hl.tile(logits.size(1)):
            values = logits[rows, words].float()
            higher = torch.maximum(peak, values.amax(1))
            total = total * torch.exp(peak - higher) + torch.exp(values - higher[:, None]).sum(1)
            picked += torch.where(words.index[None, :] == labels[rows, None], values, 0).sum(1)
            peak = higher
        losses[rows] = peak + torch.log(total) - picked
    return losses.mean()


def loss_by_kernels(model: torch.nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    """`model` is a `LlamaForCausalLM`, and only lends its weights."""
    body, epsilon = model.model, model.config.rms_norm_eps
    x = body.embed_tokens(tokens[:, :-1])
    angles = torch.arange(x.size(1), device=x.device)[:, None] * body.rotary_emb.inv_freq.float()
    cos, sin = angles.cos(), angles.sin()
    for layer in body.layers:
        heads, mlp = layer.self_attn, layer.mlp
        normal = rms_norm(x, layer.input_layernorm.weight, epsilon)
        projections = heads.q_proj, heads.k_proj, heads.v_proj
        q, k, v = (project(normal).unflatten(2, (-1, heads.head_dim)) for project in projections)
        x = x + heads.o_proj(attention(rotate(q, cos, sin), rotate(k, cos, sin), v).flatten(2))
        normal = rms_norm(x, layer.post_attention_layernorm.weight, epsilon)
        x = x + linear(gated(normal, mlp.gate_proj.weight, mlp.up_proj.weight), mlp.down_proj.weight)
    logits = model.lm_head(rms_norm(x, body.norm.weight, epsilon))
    return cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def loss_by_pytorch(model: torch.nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    logits = model(tokens[:, :-1], use_cache=False).logits
    return F.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())


def train(model: torch.nn.Module, loss_of, batches: list[torch.Tensor], steps: int) -> list[float]:
    model = copy.deepcopy(model)
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=3e-5, fused=True), []
    for step in range(steps):
        optimizer.zero_grad()
        (loss := loss_of(model, batches[step % len(batches)])).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def compare_losses(model: torch.nn.Module, batches: list[torch.Tensor], steps: int) -> None:
    ours, theirs = (train(model, loss_of, batches, steps) for loss_of in (loss_by_kernels, loss_by_pytorch))
    for step, (one, other) in enumerate(zip(ours, theirs, strict=True)):
        print(f"step {step + 1:2}: loss {one:.6f} by kernels, {other:.6f} by PyTorch")
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)
    assert ours[-1] < ours[(steps - 1) % len(batches)]


def passes(model: torch.nn.Module, tokens: torch.Tensor) -> dict:
    """Each contender's forward and backward pass."""

    def run(loss_of):
        model.zero_grad()
        loss_of(model, tokens).backward()

    contenders = {
        "kernels": loss_by_kernels,
        "eager": loss_by_pytorch,
        "compile": torch.compile(loss_by_pytorch),
    }
    return {name: functools.partial(run, loss_of) for name, loss_of in contenders.items()}


def measure(name: str, run) -> None:
    run()
    torch.cuda.reset_peak_memory_stats()
    seconds = []
    for _ in range(7):
        torch.cuda.synchronize()
        start = time.perf_counter()
        run()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated() / 2**30
    print(f"{name}: {statistics.median(seconds) * 1e3:.1f} ms, {peak:.2f} GiB", flush=True)


def main(device: str) -> None:
    import transformers

    sizes = {"hidden_size": 48, "intermediate_size": 72, "num_attention_heads": 3, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=100, num_hidden_layers=2, **sizes)
    compare_losses(
        transformers.LlamaForCausalLM(config).to(device), [torch.randint(100, (2, 20), device=device)], 3
    )


if __name__ == "__main__":
    import transformers

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--time", action="store_true", help="in bfloat16, on 8 sequences of 2048 tokens, on a GPU"
    )
    is_timed, device = parser.parse_args().time, "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.bfloat16 if is_timed else torch.float32
    )
    if is_timed:
        for contender in passes(
            model.cuda(), torch.randint(model.config.vocab_size, (8, 2049), device="cuda")
        ).items():
            measure(*contender)
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        texts = [f"user\n{question}\nassistant\n{answer}" for question, answer in CONVERSATIONS]
        rows = [tokenizer(text).input_ids for text in texts]
        tokens = torch.tensor([row[: min(map(len, rows))] for row in rows], device=device)
        compare_losses(model.to(device), list(tokens.split(2)), steps=20)
