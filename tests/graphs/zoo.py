"""Tiny versions of twelve models, each with inputs of two sizes."""

import timm
import torch
import transformers as hub

VOCABULARY = 101
_TEXT = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
_LAYERS = {"hidden_size": 32, "intermediate_size": 56, "num_hidden_layers": 2, "num_attention_heads": 4}
_DECODER = {**_TEXT, **_LAYERS, "num_key_value_heads": 2, "use_cache": False}


def _tokens(size):
    ids = torch.randint(1, VOCABULARY, (2 + size, 11 + 6 * size))
    return {"input_ids": ids, "labels": ids.clone()}


def _padded(size):
    inputs = _tokens(size)
    mask = torch.ones_like(inputs["input_ids"])
    mask[0, -3:] = 0
    return inputs | {"attention_mask": mask}


def _speech(size):
    return {"input_features": torch.randn(2 + size, 8, 36), "labels": _tokens(size)["labels"]}


def _images(size):
    return {"x": torch.randn(3 + size, 3, 64, 64)}


def _whisper():
    halves = {"layers": 1, "attention_heads": 2, "ffn_dim": 40}
    sizes = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in halves.items()}
    config = hub.WhisperConfig(
        **_TEXT, **sizes, d_model=32, num_mel_bins=8, max_source_positions=18, decoder_start_token_id=0,
        use_cache=False, begin_suppress_tokens=None,
    )  # fmt: skip
    return hub.WhisperForConditionalGeneration(config)


MODELS = {
    "gpt2": (
        lambda: hub.GPT2LMHeadModel(hub.GPT2Config(**_TEXT, n_embd=32, n_layer=2, n_head=2, n_positions=32)),
        _tokens,
    ),
    "llama": (lambda: hub.LlamaForCausalLM(hub.LlamaConfig(**_DECODER)), _padded),
    "qwen3": (lambda: hub.Qwen3ForCausalLM(hub.Qwen3Config(**_DECODER, head_dim=8)), _tokens),
    "gpt_neox": (
        lambda: hub.GPTNeoXForCausalLM(hub.GPTNeoXConfig(**_TEXT, **_LAYERS, use_cache=False)),
        _tokens,
    ),
    "mixtral": (
        lambda: hub.MixtralForCausalLM(
            hub.MixtralConfig(**_DECODER, num_local_experts=4, experts_implementation="batched_mm")
        ),
        _tokens,
    ),
    "bert": (
        lambda: hub.BertForMaskedLM(hub.BertConfig(**_TEXT, **_LAYERS, max_position_embeddings=32)),
        _padded,
    ),
    "distilbert": (
        lambda: hub.DistilBertForMaskedLM(
            hub.DistilBertConfig(**_TEXT, dim=32, hidden_dim=56, n_layers=2, n_heads=4)
        ),
        _tokens,
    ),
    "t5": (
        lambda: hub.T5ForConditionalGeneration(
            hub.T5Config(
                **_TEXT,
                d_model=32,
                d_kv=8,
                d_ff=56,
                num_layers=1,
                num_heads=4,
                decoder_start_token_id=0,
                use_cache=False,
            )
        ),
        _padded,
    ),
    "whisper": (_whisper, _speech),
    "vit": (
        lambda: timm.models.VisionTransformer(64, 16, num_classes=7, embed_dim=32, depth=2, num_heads=2),
        _images,
    ),
    "resnet": (
        lambda: timm.models.ResNet(
            timm.models.resnet.BasicBlock, (1, 1, 1, 1), 7, channels=(64, 16, 16, 16), zero_init_last=False
        ),
        _images,
    ),
    "convnext": (
        lambda: timm.models.ConvNeXt(
            num_classes=7, depths=(1, 1, 1, 1), dims=(16, 16, 24, 24), ls_init_value=0.5
        ),
        _images,
    ),
}


def make(name, device):
    """The model, which trains without dropout, and a function that gives its inputs of size 0 or 1."""
    build, inputs = MODELS[name]
    model = build().to(device).eval()
    for module in model.modules():
        module.training = isinstance(module, torch.nn.BatchNorm2d)
    return model, lambda size: {key: value.to(device) for key, value in inputs(size).items()}


def step(model, run, inputs):
    """The outputs, the gradients and the buffers after one pass in each direction."""
    model.zero_grad()
    out = run(**inputs)
    logits, loss = (out, out.sin().mean()) if isinstance(out, torch.Tensor) else (out.logits, out.loss)
    loss.backward()
    gradients = {name: each.grad for name, each in model.named_parameters()}
    return {"logits": logits, "loss": loss, **gradients, **dict(model.named_buffers())}
