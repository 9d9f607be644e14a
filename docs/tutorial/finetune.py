"""Fine-tune distilgpt2 on sentences that are weighted by a quality score."""

import argparse
import random

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=5e-5)
parser.add_argument("--repaired", action="store_true", help="fill in the missing score")
options = parser.parse_args()

set_seed(0)
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")

rows = []
for _ in range(96):
    a, b = random.randint(1, 9), random.randint(1, 9)
    tokens = tokenizer(f"What is {a} plus {b}? It is {a + b}.")["input_ids"]
    rows.append({"input_ids": tokens, "labels": tokens, "score": random.uniform(0.5, 1)})
if not options.repaired:
    rows[70]["score"] = float("nan")  # an empty cell, as pandas reads it


class WeightedTrainer(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        scores = inputs.pop("score")
        return model(**inputs).loss * scores.mean()


arguments = TrainingArguments(
    "out",
    learning_rate=options.lr,
    warmup_steps=24,
    per_device_train_batch_size=2,
    num_train_epochs=1,
    logging_steps=4,
    save_steps=16,
    save_total_limit=3,
    remove_unused_columns=False,
    disable_tqdm=True,
)
WeightedTrainer(model, arguments, train_dataset=rows).train()
