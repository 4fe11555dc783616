"""Fine-tunes the pretrained distilgpt2 for a few steps with the transformers Trainer.

The script knows nothing of npu-probe. It needs `pip install transformers accelerate`, and downloads
the model from huggingface.co. To check it:

    probe certs tls
    probe-server --tls-path tls --rank-list 0 &
    probe-agent --server localhost --tls-path tls -- python examples/finetune_distilgpt2.py
"""

import hashlib
import tempfile

import torch
import transformers

MODEL = "distilbert/distilgpt2"
SENTENCES = [
    "The loss was flat for a week, and then it rose without a reason.",
    "One kernel in a million calls returned a number that was slightly too large.",
    "A second machine did the same sums again, with more digits.",
    "The two answers differed in the last column only.",
    "Nobody had changed the model, the data or the learning rate.",
    "After the fix, both runs followed the same curve to the end.",
]


def main():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    with tempfile.TemporaryDirectory() as scratch:
        arguments = transformers.TrainingArguments(
            scratch,
            max_steps=3,
            per_device_train_batch_size=2,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            dataloader_pin_memory=False,
        )
        transformers.Trainer(
            model,
            arguments,
            train_dataset=[tokenizer(sentence) for sentence in SENTENCES],
            data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        ).train()
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
    print("weights", hashlib.sha256(weights.numpy()).hexdigest())


if __name__ == "__main__":
    main()
