"""The Hugging Face Trainer on a random model.

finetune.py make FOLDER LAYERS WIDTH    saves a model in shards
finetune.py FOLDER [PHASE]              loads, trains and evaluates; waits inside that phase
"""

import signal
import sys
import time

import torch
from progress import report
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

VOCABULARY, LENGTH = 16384, 32
folder, wait_in, *_ = *sys.argv[1:], None


def reach(phase):
    if phase == wait_in:
        report("ready")
        signal.pause()


class Model(GPT2LMHeadModel):
    def post_init(self):
        reach("loading")
        super().post_init()


class Phases(TrainerCallback):
    def on_train_begin(self, *_, **__):
        report("training")

    def on_step_end(self, *_, **__):
        time.sleep(0.15 if wait_in else 1)  # for tqdm to draw each step, or memory to be level

    def on_prediction_step(self, *_, **__):
        reach("evaluating")


def samples(count):
    tokens = torch.randint(VOCABULARY, (LENGTH,))
    return [{"input_ids": tokens, "labels": tokens}] * count


def main():
    arguments = TrainingArguments(
        "output", use_cpu=True, max_steps=20, eval_strategy="steps", eval_steps=10,
        per_device_train_batch_size=1, per_device_eval_batch_size=2, save_strategy="no",
    )  # fmt: skip
    report("loading")
    model = Model.from_pretrained(folder, dtype=torch.float32)
    Trainer(
        model, arguments, train_dataset=samples(100), eval_dataset=samples(5000),
        compute_metrics=lambda _: {}, callbacks=[Phases],
    ).train()  # fmt: skip


if folder == "make":
    layers, width = map(int, sys.argv[3:])
    config = GPT2Config(vocab_size=VOCABULARY, n_layer=layers, n_embd=width, n_head=2)
    GPT2LMHeadModel(config).half().save_pretrained(sys.argv[2], max_shard_size="60MB")
else:
    main()
