"""Quantises a pretrained decoder by each of torchao's recipes, and runs it under the agent.

    python -m tests.support.torchao_job SERVER TLS JOB LAYERS TOKENS

Each recipe has two steps. In the first it is applied, and the model runs. In the second the model
runs again, and the recipe's product is 2% too large.
"""

import copy
import os
import sys
import uuid
from collections import Counter
from functools import partial
from pydoc_data.topics import topics
from typing import NamedTuple

import torch

from probe_agent import Agent
from tests.support.faulty_kernels import Fault, planted
from tests.support.processes import first_on_path, run

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GAIN = 1.02
# The kernel that multiplies, for each recipe. Those for weights alone mostly turn them to floats.
PRODUCTS = {
    "int8 weights": "mm",
    "int8 weights and activations": "_int_mm",
    "int4 weights": "_weight_int4pack_mm_for_cpu",
    "float8 weights": "mm",
    "float8 by tensor": "_scaled_mm",
    "float8 by row": "_scaled_mm",
}


def recipes():
    """Those for float8 activations are the ones for training. The others refuse a CPU."""
    from torchao import float8, quantization
    from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

    def for_inference(config, **options):
        return partial(quantization.quantize_, config=config(**options, set_inductor_config=False))

    def for_training(name):
        config = float8.Float8LinearConfig.from_recipe_name(name)
        return partial(float8.convert_to_float8_training, config=config)

    return [
        for_inference(quantization.Int8WeightOnlyConfig),
        for_inference(quantization.Int8DynamicActivationInt8WeightConfig),
        for_inference(PrototypeInt4WeightOnlyConfig, group_size=64),
        for_inference(quantization.Float8WeightOnlyConfig),
        for_training("tensorwise"),
        for_training("rowwise"),
    ]


def too_large(right, *args, **kwargs):
    result = right(*args, **kwargs)
    return (result.double() * GAIN).to(result.dtype)


def main(server, tls, job, layers, tokens):
    import transformers

    options = {"dtype": torch.bfloat16, "num_hidden_layers": int(layers)}
    pretrained = transformers.AutoModel.from_pretrained(MODEL, **options)
    text = transformers.AutoTokenizer.from_pretrained(MODEL)(topics["assert"], return_tensors="pt")
    ids = text.input_ids[:, : int(tokens)]
    applied = recipes()
    models = [copy.deepcopy(pretrained) for _ in PRODUCTS]
    with Agent(server=server, tls_path=tls, job_id=job, coverage="all") as agent, torch.no_grad():
        for model, recipe, product in zip(models, applied, PRODUCTS.values(), strict=True):
            recipe(model)
            model(ids)
            agent.step()
            with planted(Fault(getattr(torch.ops.aten, product).default, too_large)):
                model(ids)
            agent.step()


class Outcome(NamedTuple):
    """The statuses of a recipe's rows."""

    healthy: Counter
    products: Counter  # Those of the healthy rows that are its product's.
    faulty_products: Counter
    beside_the_fault: Counter


def measure(server, layers, tokens, timeout=None):
    """Run the job. Return each recipe's outcome, and the findings."""
    name = uuid.uuid4().hex
    arguments = "-m", __name__, server.address, server.tls, name, layers, tokens
    stacks = first_on_path(os.environ["PROBE_TEST_STACKS"])
    process = run("python", *arguments, env=stacks, timeout=timeout)
    assert process.returncode == 0, process.stderr
    results, outcomes = server.job(name), {}
    rows = results.details()
    for number, (recipe, product) in enumerate(PRODUCTS.items()):
        found = outcomes[recipe] = Outcome(*(Counter() for _ in Outcome._fields))
        for row in rows:
            is_product = row["Operator"] == f"aten.{product}.default"
            if int(row["Step"]) == 2 * number:
                found.healthy[row["Status"]] += 1
                found.products[row["Status"]] += is_product
            elif int(row["Step"]) == 2 * number + 1:
                counts = found.faulty_products if is_product else found.beside_the_fault
                counts[row["Status"]] += 1
    return outcomes, results.summary["findings"]


if __name__ == "__main__":
    main(*sys.argv[1:])
