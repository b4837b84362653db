"""What transformers says, as JSON: python hugging_face.py TASK FOLDER [ARGUMENT...]. Each task is a function here."""

import json
import os
import sys
from pathlib import Path

import tiny_models
import torch
import transformers as T
from PIL import Image
from safetensors.torch import save_file
from torch.export import Dim
from torch.nn.functional import cross_entropy

CHECKOUT = Path(__file__).parent.parent
sys.path += [str(CHECKOUT / "src/bin/epochflow/import")]


def inputs_of(name, rows, length):
    if name in ["vit", "resnet"]:
        return {"pixel_values": torch.randn(rows, 3, 32, 32)}
    mask = torch.arange(length) < torch.randint(1, length + 1, (rows, 1))
    inputs = {"input_ids": torch.randint(5, 300, (rows, length)) * mask, "attention_mask": mask.long()}
    return inputs | ({"decoder_input_ids": torch.randint(5, 300, (rows, length + 2))} if name == "t5" else {})


def export(name, model, path):
    inputs = inputs_of(name, 3, 7)
    shapes = {key: dict.fromkeys(range(2 if one.dim() == 2 else 1), Dim.DYNAMIC) for key, one in inputs.items()}
    fixed = {"use_cache": False} if name in ["gpt2", "llama", "t5"] else {}
    program = torch.export.export(model, (), inputs | fixed, dynamic_shapes=shapes | dict.fromkeys(fixed))
    torch.export.save(program, path)


def gradients(folder, *names):
    """Exports each model in training mode with no dropout, and saves its loss and gradients at other shapes."""
    for name in names:
        torch.manual_seed(0)
        model = getattr(tiny_models, name)(0.0).train()
        export(name, model, folder / f"{name}.pt2")
        start = {key: buffer.clone() for key, buffer in model.named_buffers()}
        for case, (rows, length) in enumerate([(5, 13), (1, 1)]):
            inputs = inputs_of(name, rows, length)
            model.zero_grad()
            model.load_state_dict(start, strict=False)
            logits = model(**inputs).logits
            targets = torch.randint(logits.shape[-1], logits.shape[:-1])
            loss = cross_entropy(logits.flatten(0, -2), targets.flatten())
            loss.backward()
            expected = model.state_dict() | {
                key: one.grad for key, one in model.named_parameters(remove_duplicate=False)
            }
            save_file(inputs | {"targets": targets}, folder / f"{name}-{case}-inputs")
            expected = {key: one.clone() for key, one in expected.items()}
            save_file(expected | {"loss": loss.detach()}, folder / f"{name}-{case}-expected")


def t5_with_dropout(folder):
    torch.manual_seed(0)
    model = tiny_models.t5(0.1)
    for mode in ["train", "eval"]:
        export("t5", model.train(mode == "train"), folder / f"{mode}.pt2")
    save_file(inputs_of("t5", 45, 6) | {"targets": torch.randint(300, (45, 8))}, folder / "inputs")


def prepare(folder, *names):
    """Saves tiny models and their data. All but BERT are imported here, which spares a start of Python for each."""
    import import_model

    tiny_models.write_data(folder)
    for name in names:
        task, labels = tiny_models.save(name, folder / f"{name}-source")
        if name != "bert":
            import_model.main(str(folder / f"{name}-source"), task, folder / name, labels)


def load(kind, path):
    model, report = kind.from_pretrained(path, output_loading_info=True)
    assert not any(report.values()), report
    return model.eval()


def score_rows(path, task, rows):
    """Returns the logits and the targets of each row, which goes through the model alone and so has no padding."""
    tokenizer = T.AutoTokenizer.from_pretrained(path)
    if task in ["causal-lm", "completion"]:
        model = load(T.AutoModelForCausalLM, path)
        for row in rows:
            first = row["other"] if task == "completion" else ""
            joined = tokenizer(first + row["text"]).input_ids
            prompt = os.path.commonprefix([tokenizer(first).input_ids, joined])
            end = tokenizer.eos_token_id
            ids = torch.tensor([[end, *joined, end]])
            yield model(input_ids=ids[:, :-1]).logits[0, len(prompt) :], ids[0, 1 + len(prompt) :]
        return
    tags = task == "token-classification"
    model = load(T.AutoModelForTokenClassification if tags else T.AutoModelForSequenceClassification, path)
    options = {"truncation": True, "max_length": model.config.max_position_embeddings, "return_tensors": "pt"}
    for row in rows:
        if tags:
            inputs = tokenizer(row["tokens"], is_split_into_words=True, **options)
            words = sorted({word for word in inputs.word_ids() if word is not None})
            logits = model(**inputs).logits[0, [inputs.word_ids().index(word) for word in words]]
            yield logits, torch.tensor([model.config.label2id[row["ner_tags"][word]] for word in words])
        else:
            inputs = tokenizer(row["text"], row["other"] if task == "pairs" else None, **options)
            yield model(**inputs).logits, torch.tensor([model.config.label2id[row["label"]]])


def score_images(path, task, folder):
    if task == "timm":
        import timm

        model = timm.create_model(f"local-dir:{path}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        names = json.loads((path / "config.json").read_text())["label_names"]
        assert list(load(T.AutoModelForImageClassification, path).config.id2label.values()) == names
    else:
        model = load(T.AutoModelForImageClassification, path)
        processor = T.AutoImageProcessor.from_pretrained(path)
        names = list(model.config.id2label.values())
    for file in sorted(folder.glob("*/*.png")):
        image = Image.open(file).convert("RGB")
        logits = (
            model(transform(image)[None]) if task == "timm" else model(**processor(image, return_tensors="pt")).logits
        )
        yield logits, torch.tensor([names.index(file.parent.name)])


@torch.no_grad()
def score(folder, *runs):
    """Loads each RUN:TASK:DATA from RUN/pretrained, and gives its loss and its accuracy."""
    scores = {}
    for run, task, data in (one.split(":") for one in runs):
        path = folder / run / "pretrained"
        if (folder / data).is_dir():
            pairs = score_images(path, task, folder / data)
        else:
            pairs = score_rows(path, task, map(json.loads, (folder / data).read_text().splitlines()))
        logits, targets = map(torch.cat, zip(*pairs, strict=True))
        accuracy = (logits.argmax(1) == targets).double().mean().item()
        scores[run] = {"loss": cross_entropy(logits, targets).item(), "accuracy": accuracy}
    return scores


def tokenize(folder, *names):
    """Saves each tokenizer, and gives what it makes of the texts, the pairs and the words of hard.jsonl."""
    rows = list(tiny_models.rows(40, 1))
    hard = [
        "",
        " ",
        "Café  ZÜRICH\ttrain\n",
        "雨 🌧 [SEP] <end> don't",
        "e\u0301 ﬁ ① 1234567 a" + "x" * 150,
        "\x00\u200b",
    ]
    rows += [{"text": text, "other": text[::-1] + ".", "tokens": [*text.split(), "!"]} for text in hard]
    (folder / "hard.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    results = []
    for at, name in enumerate(names):
        tokenizer = getattr(tiny_models, name)() if "/" not in name else T.AutoTokenizer.from_pretrained(name)
        tokenizer.backend_tokenizer.enable_padding(length=64)
        tokenizer.backend_tokenizer.enable_truncation(5)
        tokenizer.backend_tokenizer.save(str(folder / f"{at}.json"))
        column = {key: [row[key] for row in rows] for key in ["text", "other", "tokens"]}
        options = {"truncation": True, "max_length": 12, "return_token_type_ids": True}
        words = tokenizer(column["tokens"], is_split_into_words=True, **options)
        word_ids = [[-1 if word is None else word for word in words.word_ids(row)] for row in range(len(rows))]
        results.append(
            {
                "text": dict(tokenizer(column["text"], return_token_type_ids=True)),
                "text,other": dict(tokenizer(column["text"], column["other"], **options)),
                "tokens": dict(words) | {"word_ids": word_ids},
            }
        )
    return results


if __name__ == "__main__":
    T.logging.set_verbosity_error()
    T.logging.disable_progress_bar()
    torch.set_num_threads(1)
    print(json.dumps(globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])))
