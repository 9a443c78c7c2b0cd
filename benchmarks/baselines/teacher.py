"""SigLIP and MPNet embeddings, then out-of-fold soft labels from scikit-learn."""

import json

import numpy as np
import torch
from clip_scores import Clip, siglip
from common import split, start
from machine import DEVICE, DTYPE
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.neighbors import KNeighborsClassifier
from transformers import AutoModel, AutoTokenizer

MPNET = "sentence-transformers/all-mpnet-base-v2"


@torch.no_grad()
def sentences(texts):
    tokenizer, model = AutoTokenizer.from_pretrained(MPNET), AutoModel.from_pretrained(MPNET).to(DEVICE, DTYPE)
    order, means = np.argsort(list(map(len, texts))), []
    for first in range(0, len(texts), 32):
        batch = [texts[place] for place in order[first : first + 32]]
        inputs = tokenizer(batch, padding=True, truncation=True, max_length=128, return_tensors="pt").to(DEVICE)
        mask = inputs["attention_mask"][..., None]
        means.append((model(**inputs).last_hidden_state.float() * mask).sum(1) / mask.sum(1))
    return torch.cat(means).cpu().numpy()[np.argsort(order)]


arguments, rows = start()
rows, clip = split(rows, "train", "val"), Clip(siglip(), arguments.compile)
clip.model.to(DTYPE)
both, text = clip.embed(rows).cpu().numpy(), sentences([row["text"] for row in rows])
members = (LogisticRegression(C=0.005), both), (LogisticRegression(), text), (KNeighborsClassifier(20), both)
labels = [row["label"] for row in rows]
votes = np.mean([cross_val_predict(member, own, labels, method="predict_proba") for member, own in members], axis=0)
(arguments.out / "soft.jsonl").write_text("\n".join(json.dumps({"logits": own}) for own in np.log(votes).tolist()))
