"""Small models of many architectures, and a step of training for each.

Run as a program, it trains those that it is given for two steps, and prints their weights' digests.
"""

import hashlib
import sys

import torch
import transformers as hf
from torch import nn

WORDS, WIDTH, BATCH, TOKENS = 500, 64, 4, 48
PRECISIONS = ("float32", "bfloat16", "float16", "autocast-bfloat16", "autocast-float16")
_BLOCKS = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 4}
_DECODER = {**_BLOCKS, "vocab_size": WORDS, "intermediate_size": 176, "use_cache": False}
_SPECIAL = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}


def _text(model_class, config, **options):
    def loss(model, dtype):
        ids = torch.randint(1, WORDS, (BATCH, TOKENS))
        mask = torch.ones_like(ids)
        mask[0, -7:] = 0
        return model(input_ids=ids, attention_mask=mask, labels=ids).loss

    return model_class.from_config(config, **options), loss


def _images(config):
    def loss(model, dtype):
        pixels = torch.randn(2 * BATCH, 3, 32, 32).to(dtype)
        return model(pixel_values=pixels, labels=torch.randint(2, (2 * BATCH,))).loss

    return hf.AutoModelForImageClassification.from_config(config), loss


def _causal(config, **options):
    return _text(hf.AutoModelForCausalLM, config, **options)


class _Recurrent(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.embed = nn.Embedding(WORDS, 32)
        self.layers = layer(32, 32, num_layers=2, bidirectional=True, batch_first=True)
        self.head = nn.Linear(64, WORDS)

    def forward(self, ids):
        logits = self.head(self.layers(self.embed(ids))[0])
        return nn.functional.cross_entropy(logits.flatten(0, 1), ids.flatten(), label_smoothing=0.1)


def _recurrent(layer):
    return _Recurrent(layer), lambda model, dtype: model(torch.randint(WORDS, (BATCH, 12)))


def _unet():
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1, padding_mode="reflect"),
        nn.GroupNorm(4, 16),
        nn.Mish(),
        nn.AvgPool2d(2),
        nn.Conv2d(16, 16, 3, padding=2, dilation=2),
        nn.InstanceNorm2d(16, affine=True),
        nn.PReLU(16),
        nn.Upsample(scale_factor=1.5, mode="bilinear"),
        nn.ConvTranspose2d(16, 3, 2, stride=2),
    )

    def loss(model, dtype):
        output = model(torch.randn(BATCH, 3, 16, 16).to(dtype))
        return nn.functional.binary_cross_entropy_with_logits(output, torch.rand_like(output))

    return model, loss


# The verdict's constants were set on these...
CALIBRATION = {
    "llama": lambda: _causal(hf.LlamaConfig(**_DECODER, num_key_value_heads=2)),
    "gpt2": lambda: _causal(
        hf.GPT2Config(vocab_size=WORDS, n_embd=WIDTH, n_layer=2, n_head=4, **_SPECIAL)
    ),
    "bert": lambda: _text(hf.AutoModelForMaskedLM, hf.BertConfig(**_DECODER)),
    "resnet": lambda: _images(
        hf.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 1])
    ),
    "lstm": lambda: _recurrent(nn.LSTM),
}
# ...and are reported on these.
REPORT = {
    "gemma2": lambda: _causal(
        hf.Gemma2Config(**_DECODER, num_key_value_heads=2, head_dim=16), attn_implementation="eager"
    ),
    "gpt_neox": lambda: _causal(hf.GPTNeoXConfig(**_DECODER)),
    "bloom": lambda: _causal(hf.BloomConfig(vocab_size=WORDS, hidden_size=WIDTH, n_head=4)),
    "mixtral": lambda: _causal(
        hf.MixtralConfig(
            **_DECODER, num_key_value_heads=2, num_local_experts=4, output_router_logits=True
        )
    ),
    "deberta": lambda: _text(
        hf.AutoModelForMaskedLM,
        hf.DebertaV2Config(**_DECODER, relative_attention=True, pos_att_type=["p2c", "c2p"]),
    ),
    "t5": lambda: _text(
        hf.AutoModelForSeq2SeqLM,
        hf.T5Config(
            vocab_size=WORDS, d_model=WIDTH, d_kv=16, d_ff=128, num_layers=1, num_heads=4,
            decoder_start_token_id=0,
        ),
    ),
    "bart": lambda: _text(
        hf.AutoModelForSeq2SeqLM,
        hf.BartConfig(
            vocab_size=WORDS, d_model=WIDTH, encoder_layers=1, decoder_layers=1,
            encoder_attention_heads=4, decoder_attention_heads=4, encoder_ffn_dim=128,
            decoder_ffn_dim=128,
        ),
    ),
    "vit": lambda: _images(
        hf.ViTConfig(**_BLOCKS, intermediate_size=128, image_size=32, patch_size=8)
    ),
    "convnext": lambda: _images(
        hf.ConvNextConfig(num_stages=2, hidden_sizes=[16, 32], depths=[1, 1], drop_path_rate=0.1)
    ),
    "regnet": lambda: _images(
        hf.RegNetConfig(embedding_size=16, hidden_sizes=[16, 32], depths=[1, 1], groups_width=8)
    ),
    "gru": lambda: _recurrent(nn.GRU),
    "unet": _unet,
}  # fmt: skip
MODELS = {**CALIBRATION, **REPORT}

_OPTIMIZERS = (
    lambda weights: torch.optim.AdamW(weights, 1e-3, eps=1e-4),
    lambda weights: torch.optim.AdamW(weights, 1e-3, eps=1e-4, foreach=True),
    lambda weights: torch.optim.AdamW(weights, 1e-3, eps=1e-4, fused=True),
    lambda weights: torch.optim.SGD(weights, 1e-2, momentum=0.9, weight_decay=1e-4),
)


def trainer(name, precision):
    """Return a function that trains one step, and returns the model. Optimizers go in turn."""
    hf.logging.set_verbosity_error()
    torch.manual_seed(0)
    model, loss = MODELS[name]()
    autocast, _, narrow = precision.rpartition("-")
    dtype = torch.float32 if autocast else getattr(torch, narrow)
    model.to(dtype).train()
    optimizer = _OPTIMIZERS[list(MODELS).index(name) % len(_OPTIMIZERS)](model.parameters())
    scaler = torch.amp.GradScaler("cpu", 256.0, enabled=precision == "autocast-float16")

    def step():
        with torch.autocast("cpu", getattr(torch, narrow) if autocast else None, bool(autocast)):
            value = loss(model, dtype)
        scaler.scale(value).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return model

    return step


if __name__ == "__main__":
    for name in sys.argv[1:]:
        step = trainer(name, "float32")
        step()
        weights = b"".join(weight.detach().numpy().tobytes() for weight in step().parameters())
        print(name, hashlib.sha256(weights).hexdigest())
