"""Fine-tunes a Hugging Face encoder on Banking77 in PyTorch. The texts are tokenized beforehand.

Each batch is padded to its longest text. It needs transformers and pandas.
"""

import argparse
from collections.abc import Callable

import pandas as pd
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import common


def make_step(args: argparse.Namespace) -> Callable[[], None]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    table = pd.read_csv(args.train)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    ids = [torch.tensor(one) for one in tokenizer(list(table.text)).input_ids]
    labels = torch.tensor(pd.factorize(table.category, sort=True)[0])
    model = transformers.AutoModelForSequenceClassification.from_pretrained(args.model, num_labels=77).train()
    model.to(args.device)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, weight_decay=0.01, fused=None if args.stock else True)
    model = common.distribute(model, args)

    def step() -> None:
        rows = torch.randint(len(ids), (args.batch_size // args.processes,))
        padded = pad_sequence([ids[row] for row in rows], batch_first=True).to(args.device, non_blocking=True)
        classes = labels[rows].to(args.device, non_blocking=True)
        optimizer.zero_grad()
        with common.autocast(args):
            loss = model(input_ids=padded, attention_mask=(padded != 0).long(), labels=classes).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()

    return step


if __name__ == "__main__":
    parser = common.arguments(__doc__, batch_size=32, steps=30)
    parser.add_argument("--model", required=True)
    parser.add_argument("--train", required=True)
    common.measure(make_step, parser.parse_args())
