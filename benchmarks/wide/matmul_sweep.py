"""One plain product over 200 shapes: the layers of published models, forward and for the weight's gradient."""

import torch
import workloads

from .common import Workload

DSL = globals().get("DSL", "ferrion")

LAYERS = {
    "gpt2_qkv": (768, 2304),
    "gpt2_down": (3072, 768),
    "gpt2_head": (768, 50304),
    "bert_large_out": (1024, 1024),
    "bert_large_up": (1024, 4096),
    "vit_huge_up": (1280, 5120),
    "qwen2_05b_up": (896, 4864),
    "qwen2_7b_qkv": (3584, 4608),
    "qwen2_7b_down": (18944, 3584),
    "gemma2_2b_up": (2304, 9216),
    "phi3_mini_qkv": (3072, 9216),
    "llama2_7b_up": (4096, 11008),
    "llama2_13b_out": (5120, 5120),
    "llama3_1b_kv": (2048, 512),
    "llama3_8b_qkv": (4096, 6144),
    "llama3_8b_down": (14336, 4096),
    "llama3_70b_kv": (8192, 1024),
    "llama3_70b_up": (8192, 28672),
    "deepseek_v3_kv": (7168, 576),
    "deepseek_v3_expert": (2048, 7168),
}
"""Each layer's input and output features."""
FORWARD_TOKENS = (1, 16, 128, 512, 2048, 16384)
GRADIENT_TOKENS = (256, 1024, 4096, 16384)

matmul = workloads.load(DSL)["matmul"].kernel


def _workload(layer, tokens, is_gradient):
    def inputs(make):
        rows, (given, made) = make(tokens, min(tokens, 40), min(tokens, 512)), make(LAYERS[layer], (48, 80))
        x = make.normal(rows, given)
        return (make.normal(rows, made).T, x) if is_gradient else (x, make.normal(made, given, scale=0.02).T)

    family = "gradient" if is_gradient else "forward"
    return Workload(
        f"{layer}_{family[0]}{tokens}", family, (matmul,), inputs, torch.mm, flops=lambda a, b: 2 * a.numel() * b.size(1)
    )


WORKLOADS = [
    _workload(layer, tokens, is_gradient)
    for is_gradient, counts in enumerate([FORWARD_TOKENS, GRADIENT_TOKENS])
    for layer in LAYERS
    for tokens in counts
]
