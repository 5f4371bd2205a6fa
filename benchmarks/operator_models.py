"""Whole models on the built-in operators, beside plain PyTorch. It needs `transformers`.

python operator_models.py agree        pretrained models give the same answers, and a Llama the same losses
python operator_models.py record FILE  writes a trace of five models' training steps, for operators.py
python operator_models.py step         times a GPT-2 training step
"""

from __future__ import annotations

import argparse
import contextlib
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import ferrion.ops
import torch
import transformers as hub
from torch import Tensor

LEAST_SHARE = 0.95


def with_ferrion(run: Callable[[], Any]) -> tuple[Any, float]:
    """The result, and the share of the calls that compute something which ran on the library."""
    with ferrion.ops.enable() as installed, ferrion.ops.record() as calls:
        result = run()
    usage = installed.usage
    left = Counter({name: usage[name].declined if name in usage else count for name, count in calls.items()})
    share = 1 - left.total() / calls.total()
    print(f"  {share:.1%} of {calls.total()} calls ran on Ferrion; the rest: {dict((+left).most_common())}")
    return result, share


def generation(device: str) -> Callable[[], Tensor]:
    tokenizer = hub.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = hub.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(device)
    prompt = tokenizer("A compiler for tile kernels should", return_tensors="pt").to(device)
    return lambda: model.generate(**prompt, max_new_tokens=32, do_sample=False, pad_token_id=0)


def classification(device: str) -> Callable[[], Tensor]:
    model = hub.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").to(device)
    images = torch.nn.functional.interpolate(torch.randn(2, 3, 14, 14), size=224, mode="bicubic").to(device)
    return torch.no_grad()(lambda: model(images).logits.topk(5).indices)


def training(device: str) -> Callable[[], Tensor]:
    config = hub.LlamaConfig(
        vocab_size=1000, hidden_size=128, intermediate_size=344, num_hidden_layers=2,
        num_attention_heads=4, num_key_value_heads=2,
    )  # fmt: skip
    start = hub.LlamaForCausalLM(config).state_dict()
    model, batches = hub.LlamaForCausalLM(config).to(device), torch.randint(100, (20, 4, 50), device=device)

    def run() -> Tensor:
        model.load_state_dict(start)
        optimiser, losses = torch.optim.AdamW(model.parameters(), lr=1e-3), []
        for tokens in batches:
            optimiser.zero_grad()
            loss = model(tokens, labels=tokens).loss
            loss.backward()
            optimiser.step()
            losses.append(loss.detach())
        return torch.stack(losses)

    return run


def agree(device: str) -> bool:
    torch.backends.cudnn.allow_tf32, verdicts = False, []
    for task in (generation, classification, training):
        print(task.__name__, flush=True)
        torch.manual_seed(0)
        run = task(device)
        expected, (actual, share) = run(), with_ferrion(run)
        gap = float(((actual - expected).abs() / expected.abs().clamp(min=1)).max())
        print(f"  largest relative difference {gap:.2g}, in {actual.tolist()}", flush=True)
        verdicts.append(gap < 1e-5 and share >= LEAST_SHARE)
    return all(verdicts)


def language_model(config: Any, kind: Any, batch: int, length: int, attention: str) -> tuple[Any, Any]:
    tokens = torch.randint(config.vocab_size, (batch, length))
    return kind.from_config(config, attn_implementation=attention), {"input_ids": tokens, "labels": tokens}


def image_model(config: Any, batch: int) -> tuple[Any, Any]:
    inputs = {"pixel_values": torch.randn(batch, 3, 224, 224), "labels": torch.randint(1000, (batch,))}
    return hub.AutoModelForImageClassification.from_config(config), inputs


def gpt2(batch: int, layers: int, attention: str) -> tuple[Any, Any]:
    config = hub.GPT2Config(n_layer=layers, use_cache=False)
    return language_model(config, hub.AutoModelForCausalLM, batch, 1024, attention)


def differentiate(model: Any, inputs: Any, device: str) -> Tensor:
    with torch.autocast(device, torch.bfloat16):
        loss = model(**inputs).loss
    loss.backward()
    return loss.detach()


def record(device: str, trace: str) -> None:
    """A transformer's layers all make the same calls, so one of them will do."""
    llama = hub.LlamaConfig(
        hidden_size=2048, intermediate_size=5632, num_hidden_layers=1, num_key_value_heads=4, use_cache=False
    )
    resnet = hub.ResNetConfig(
        layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    with torch.device(device):
        models = [
            gpt2(4, 1, "eager"),
            language_model(hub.BertConfig(num_hidden_layers=1), hub.AutoModelForMaskedLM, 32, 128, "sdpa"),
            language_model(llama, hub.AutoModelForCausalLM, 4, 1024, "sdpa"),
            image_model(hub.ViTConfig(num_hidden_layers=1, num_labels=1000), 64),
            image_model(resnet, 64),
        ]
    with ferrion.ops.record(trace) as calls:
        while models:
            differentiate(*models.pop(), device)
    print(f"{calls.total()} calls of {len(calls)} operators")


class Step:
    """GPT-2's 124M parameters on 8 x 1024 tokens, with bfloat16 autocast and AdamW."""

    def __init__(self, attention: str, layers: int = 12) -> None:
        with torch.device("cuda"):
            self._model, self._inputs = gpt2(8, layers, attention)
        self._attention, self._optimiser = attention, torch.optim.AdamW(self._model.parameters(), lr=1e-4)
        self()
        print(f"GPT-2 with {attention} attention")
        with_ferrion(self)

    def __call__(self) -> Tensor:
        loss = differentiate(self._model, self._inputs, "cuda")
        self._optimiser.step()
        self._optimiser.zero_grad()
        return loss

    def _measure(self, is_enabled: bool) -> tuple[float, int]:
        with ferrion.ops.enable() if is_enabled else contextlib.nullcontext():
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
            start = time.perf_counter()
            self()
            torch.cuda.synchronize()
            return time.perf_counter() - start, torch.cuda.max_memory_allocated()

    def compare(self, rounds: int = 7) -> None:
        turns = [(self._measure(False), self._measure(True)) for _ in range(rounds)]
        (theirs, their_bytes), (ours, our_bytes) = (
            map(statistics.median, zip(*side, strict=True)) for side in zip(*turns, strict=True)
        )
        print(
            f"{self._attention}: {ours * 1e3:.1f} ms against {theirs * 1e3:.1f},",
            f"{theirs / ours:.2f} of the speed;",
            f"{our_bytes / 2**30:.2f} GiB against {their_bytes / 2**30:.2f}",
            flush=True,
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["agree", "record", "step"])
    parser.add_argument("trace", nargs="?", default="models.txt")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    if options.action == "agree":
        return 0 if agree(options.device) else 1
    if options.action == "record":
        record(options.device, options.trace)
    else:
        for attention in ("sdpa", "eager"):
            Step(attention).compare()
    return 0


if __name__ == "__main__":
    sys.exit(main())
