"""Transformers' Trainer with dynamic padding and a loader worker: ViLT BitFit, ViLT DAPT, or text BitFit.

Batch sizes, rates, picture size and the part of a long text that is kept are memeray's, and there is no dropout.
"""

import torch
import transformers as hf
from common import bitfit, picture, quality, report_held_out, split, start
from machine import BF16, LOADERS, ON_CPU
from torch import nn
from torch.nn import functional as F


class Classifier(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder, self.head = bitfit(encoder), nn.Linear(encoder.config.hidden_size, 2)

    def forward(self, inputs, labels):
        output, mask = self.encoder(**inputs), inputs["attention_mask"][..., None]
        is_vilt = "pixel_values" in inputs
        features = output.pooler_output if is_vilt else (output.last_hidden_state * mask).sum(1) / mask.sum(1)
        logits = self.head(features).float()
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}


def labelled(inputs, rows):
    return {"inputs": dict(inputs), "labels": torch.tensor([row["label"] for row in rows])}


def vilt_inputs(backbone):
    tokenizer = hf.AutoTokenizer.from_pretrained(backbone)
    processor = hf.ViltProcessor(hf.ViltImageProcessor(size={"shortest_edge": 256}), tokenizer)
    options = {"padding": True, "truncation": True, "max_length": 40, "return_tensors": "pt"}
    return tokenizer, lambda rows: processor(list(map(picture, rows)), [row["text"] for row in rows], **options)


def vilt(backbone):
    _, prepare = vilt_inputs(backbone)
    return Classifier(hf.ViltModel.from_pretrained(backbone)), lambda rows: labelled(prepare(rows), rows), 32, 1e-3


def dapt(backbone):
    tokenizer, prepare = vilt_inputs(backbone)
    masker = hf.DataCollatorForLanguageModeling(tokenizer, mask_replace_prob=1.0, random_replace_prob=0.0)

    def collate(rows):
        inputs = dict(prepare(rows))
        inputs["input_ids"], inputs["labels"] = masker.torch_mask_tokens(inputs["input_ids"])
        return inputs

    return hf.ViltForMaskedLM.from_pretrained(backbone), collate, 32, 5e-5


def text(backbone):
    tokenizer = hf.AutoTokenizer.from_pretrained(backbone)
    options = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "add_pooling_layer": False}
    encoder = hf.AutoModel.from_pretrained(backbone, attn_implementation="eager" if ON_CPU else "sdpa", **options)

    def collate(rows):
        ends = [ids[:48] + ids[48:][-80:] for ids in tokenizer([row["text"] for row in rows])["input_ids"]]
        return labelled(tokenizer.pad({"input_ids": ends}, return_tensors="pt"), rows)

    return Classifier(encoder), collate, 16, 3e-3


def main():
    arguments, rows = start(backbone="", epochs=1)
    hf.set_seed(0)
    model, collate, batch, rate = {"vilt": vilt, "dapt": dapt, "text": text}[arguments.task](arguments.backbone)
    for module in model.modules() if arguments.compile else ():
        if isinstance(module, hf.GradientCheckpointingLayer):
            module.compile(dynamic=True)
    settings = hf.TrainingArguments(
        arguments.out,
        num_train_epochs=arguments.epochs,
        per_device_train_batch_size=batch,
        per_device_eval_batch_size=batch,
        learning_rate=rate,
        warmup_steps=0.1,
        bf16=BF16,
        use_cpu=ON_CPU,
        dataloader_num_workers=LOADERS,
        dataloader_persistent_workers=True,
        eval_strategy="no" if arguments.task == "dapt" else "epoch",
        save_strategy="no",
        remove_unused_columns=False,
        disable_tqdm=True,
        logging_steps=20,
    )
    trainer = hf.Trainer(model, settings, collate, split(rows, "train"), split(rows, "val"))

    class HeldOut(hf.TrainerCallback):
        def on_evaluate(self, *_, **__):
            report_held_out(lambda: quality(split(rows, "test"), trainer.predict(split(rows, "test")).predictions))

    if arguments.task == "text":
        trainer.add_callback(HeldOut)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
