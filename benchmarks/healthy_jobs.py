"""Jobs in which nothing goes wrong, though much in them could be mistaken for that.

python -m benchmarks.healthy_jobs JOB STEPS SEED

The text is Python's own reference manual. Pretrained models come from Hugging Face.
"""

import math
import os
import random
import sys
from functools import partial
from pydoc_data.topics import topics

import torch
import transformers
from torch import nn

PARAGRAPHS = [part for topic in topics.values() for part in topic.split("\n\n") if len(part) > 20]
IGNORED = -100


def train(model, loss_of, steps, rate, warm_up=0, dtype=None, scaler=None, clips=False):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, rate)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    model.train()
    for step in range(steps):
        factor = min((step + 1) / warm_up, math.cos(step / steps * 1.5)) if warm_up else 1
        optimizer.param_groups[0]["lr"] = rate * factor
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss = loss_of(model)
        scaler.scale(loss).backward()
        if clips:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(weights, 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def bytes_loss(model, batch=2, most=48):
    """The paragraphs differ in length, and are padded on the left."""
    rows = [text.encode()[:most] for text in random.sample(PARAGRAPHS, batch)]
    tokens = torch.tensor([list(row.rjust(max(map(len, rows)), b"\0")) for row in rows])
    labels = tokens.masked_fill(tokens == 0, IGNORED)
    return model(input_ids=tokens, attention_mask=tokens != 0, labels=labels).loss


def llama():
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=192,
        num_hidden_layers=2,
        num_attention_heads=4,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def float32(steps):
    train(llama(), bytes_loss, steps, 1e-3)


def warm_up(steps):
    train(llama(), bytes_loss, steps, 5e-3, warm_up=steps // 5, clips=True)


def float16_with_a_scaler(steps):
    """The scale starts too high and grows quickly, so that about one update in 25 is skipped."""
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, growth_interval=25)
    train(llama(), bytes_loss, steps, 1e-3, 50, torch.float16, scaler, clips=True)


def bfloat16_with_one_sample(steps):
    config = transformers.GPT2Config(
        vocab_size=256, n_embd=64, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config)
    train(model, partial(bytes_loss, batch=1), steps, 1e-3, dtype=torch.bfloat16)


def loss_that_vanishes(steps):
    """Batches are small and the classes overlap a little, so a rare sample has a large loss."""
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 4)
    classes = torch.randn(4, 3, 8, 8) * 0.4

    def loss_of(model):
        labels = torch.randint(4, (8,))
        return nn.functional.cross_entropy(model(classes[labels] + torch.randn(8, 3, 8, 8)), labels)

    train(nn.Sequential(*layers), loss_of, steps, 3e-3)


def two_ranks(steps):
    torch.distributed.init_process_group("gloo")
    train(nn.parallel.DistributedDataParallel(llama()), bytes_loss, steps, 1e-3, warm_up=50)
    torch.distributed.destroy_process_group()


def _batches(name, batch, most, side):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def draw():
        texts = [text[: random.randint(20, 200)] for text in random.sample(PARAGRAPHS, batch)]
        options = {"padding": True, "truncation": True, "max_length": most}
        return texts, tokenizer(texts, return_tensors="pt", **options)

    return draw


def pretrained_encoder(steps):
    """It learns whether a paragraph is indented, which its tokens hardly show."""
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    model.base_model.embeddings.requires_grad_(False)
    draw = _batches(name, 2, 16, "right")

    def loss_of(model):
        texts, batch = draw()
        return model(**batch, labels=torch.tensor([int(text[0] == " ") for text in texts])).loss

    train(model, loss_of, steps, 3e-5, warm_up=steps // 10)


def pretrained_decoder(steps):
    """Its largest activations are above 1,000. Only the layer norms train."""
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    for key, weight in model.named_parameters():
        weight.requires_grad_("ln_" in key)
    draw = _batches(name, 2, 12, "right")

    def loss_of(model):
        _, batch = draw()
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, IGNORED)
        return model(**batch, labels=labels, use_cache=False).loss

    train(model, loss_of, steps, 1e-3, warm_up=steps // 10)


def pretrained_serving(steps):
    """Each pass counts as a step. Its largest activations are above 10,000."""
    name, length = "HuggingFaceTB/SmolLM2-135M-Instruct", 10
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    draw = _batches(name, 2, 24, "left")
    for _ in range(steps // length):
        model.generate(**draw()[1], min_new_tokens=length, max_new_tokens=length, do_sample=True)


JOBS = {
    job.__name__: job
    for job in (
        float32,
        warm_up,
        float16_with_a_scaler,
        bfloat16_with_one_sample,
        loss_that_vanishes,
        two_ranks,
        pretrained_encoder,
        pretrained_decoder,
        pretrained_serving,
    )
}

if __name__ == "__main__":
    seed = 1000 * int(sys.argv[3]) + int(os.environ.get("RANK", 0))
    random.seed(seed)
    torch.manual_seed(seed)
    JOBS[sys.argv[1]](int(sys.argv[2]))
