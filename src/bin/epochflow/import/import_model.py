"""Turns a Hugging Face model into a folder for epochflow: python import_model.py MODEL TASK OUT [LABELS].

`epochflow import` runs this, after it has checked the arguments.
"""

from __future__ import annotations

import dataclasses
import inspect
import json
import sys
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers

from import_graphs import Limits, Refusal, export_graphs, note, save_weights
from import_images import image_settings

FORMAT = 1
AUTO_CLASSES = {
    "text-classification": "AutoModelForSequenceClassification",
    "token-classification": "AutoModelForTokenClassification",
    "causal-lm": "AutoModelForCausalLM",
    "image-classification": "AutoModelForImageClassification",
}
# A tokenizer or a model that has no limit on the length gives a huge number, or none.
NO_LIMIT = 1 << 20


def load_config(name: str, labels: int | None) -> Any:
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if labels is not None and labels != config.num_labels:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, num_labels=labels)
    if getattr(config, "quantization_config", None):
        raise Refusal(f"{name!r} is quantised; import the model that it was made from")
    for key, rate in config.to_dict().items():
        if key.endswith("layerdrop") and rate:
            note(f"{key} is set to 0, since a graph cannot skip layers at random")
            setattr(config, key, 0.0)
    return config


def load_model(name: str, task: str, config: Any, labels: int | None) -> tuple[Any, set[str]]:
    """Returns the model, and the names of the parameters that its files did not hold."""
    # The new head is the same on every host that imports the model.
    torch.manual_seed(0)
    model, report = getattr(transformers, AUTO_CLASSES[task]).from_pretrained(
        name,
        config=config,
        dtype=torch.float32,
        trust_remote_code=False,
        ignore_mismatched_sizes=labels is not None,
        output_loading_info=True,
    )
    mismatched = {key if isinstance(key, str) else key[0] for key in report["mismatched_keys"]}
    new = (set(report["missing_keys"]) | mismatched) & set(dict(model.named_parameters()))
    if task != "causal-lm" and labels is None and new:
        raise Refusal(f"{name!r} has no head for {task}; give --labels with the number of your classes")
    if task != "causal-lm" and config.num_labels < 2:
        raise Refusal(f"{name!r} has a head for regression; give --labels with the number of your classes")
    if new:
        more = f" and {len(new) - 8} more" if len(new) > 8 else ""
        note(f"these weights are new, and start at random: {', '.join(sorted(new)[:8])}{more}")
    if task == "causal-lm" and getattr(config, "is_decoder", True) is False and not is_causal(model):
        raise Refusal(f"{name!r} sees later tokens, so it is no causal language model; choose another --task")
    return model, new


def is_causal(model: Any) -> bool:
    ids = torch.tensor([[1, 2, 3, 4], [1, 2, 3, 5]])
    with torch.no_grad():
        logits = model.eval()(input_ids=ids, attention_mask=torch.ones_like(ids)).logits
    return bool(torch.allclose(logits[0, :-1], logits[1, :-1], rtol=1e-5, atol=1e-6))


def separates_documents(model: Any) -> bool:
    """Returns whether a text that starts its positions anew is computed as if it stood alone."""
    if "position_ids" not in inspect.signature(model.forward).parameters:
        return False
    ids = torch.tensor([[1, 2, 3, 4, 5, 6, 7]])
    with torch.no_grad():
        packed = model.eval()(input_ids=ids, position_ids=torch.tensor([[0, 1, 2, 0, 1, 2, 3]]), use_cache=False).logits
        alone = model(input_ids=ids[:, 3:], use_cache=False).logits
    return bool(torch.allclose(packed[:, 3:], alone, rtol=1e-4, atol=1e-4 * float(alone.abs().max())))


def document_tokens(name: str, tokenizer: Any) -> dict[str, int]:
    """A text starts with the tokenizer's own first token if it adds one, and otherwise with the end of another."""
    if tokenizer.eos_token_id is None:
        raise Refusal(f"the tokenizer of {name!r} has no end token; save it into a folder with an eos_token")
    adds_start = tokenizer("a").input_ids[:1] == [tokenizer.bos_token_id]
    start = tokenizer.bos_token_id if adds_start else tokenizer.eos_token_id
    return {"start_token_id": start, "eos_token_id": tokenizer.eos_token_id}


def load_tokenizer(name: str, task: str) -> Any:
    # Each word is encoded by itself, so byte-level tokenizers must put the space before it back.
    options = {"add_prefix_space": True} if task == "token-classification" else {}
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False, **options)
    # Without its files, transformers makes a tokenizer that knows only the special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise Refusal(f"{name!r} has no tokenizer; save one into its folder with tokenizer.save_pretrained")
    if not tokenizer.is_fast:
        raise Refusal(f"the tokenizer of {name!r} has no tokenizer.json; choose a model with a fast tokenizer")
    if task == "text-classification" and tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def longest_input(model: Any, tokenizer: Any) -> int:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or NO_LIMIT
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    # RoBERTa and its kin count positions from after the padding's id.
    if (padding := getattr(table, "padding_idx", None)) is not None:
        positions -= padding + 1
    return int(min(positions if positions > 0 else NO_LIMIT, tokenizer.model_max_length, NO_LIMIT))


def check_padding(name: str, model: Any, inputs: dict[str, Any]) -> None:
    """Refuses a model whose result for the last row changes with the padding at its end."""
    length = inputs["input_ids"].shape[1] - 2
    alone = {key: value[-1:, :length] if torch.is_tensor(value) else value for key, value in inputs.items()}
    with torch.no_grad():
        expected = model.eval()(**alone).logits[0]
        padded = model(**inputs).logits[-1, : len(expected)]
    if not torch.allclose(padded, expected, rtol=1e-3, atol=1e-3 * float(expected.abs().max())):
        raise Refusal(f"{name!r} reads the padding after a text, which would change its results; choose another model")


def import_text(name: str, task: str, model: Any, out: Path) -> dict[str, Any]:
    tokenizer = load_tokenizer(name, task)
    config = model.config.get_text_config()
    # A decoder finds each text's last token by this id.
    if getattr(config, "pad_token_id", None) is None and task == "text-classification":
        config.pad_token_id = tokenizer.pad_token_id
    pad = getattr(config, "pad_token_id", None)
    vocabulary = model.get_input_embeddings().weight.shape[0]
    pad = pad if pad is not None and 0 <= pad < vocabulary else 0
    if len(tokenizer) > vocabulary:
        note(f"the tokenizer has {len(tokenizer)} tokens and the model {vocabulary}, so the others cannot be used")
    arguments = inspect.signature(model.forward).parameters
    longest = longest_input(model, tokenizer)
    words = [id for id in range(min(vocabulary, 1000)) if id != pad and id not in tokenizer.all_special_ids]
    templated = tokenizer("a").input_ids
    end = templated[-1] if templated and templated[-1] in tokenizer.all_special_ids else None

    settings: dict[str, Any] = {"pad_token_id": pad}
    packs = task == "causal-lm" and separates_documents(model)
    if task == "causal-lm":
        settings |= document_tokens(name, tokenizer) | {"separates_documents": packs}
        if not packs:
            note("the model cannot keep packed texts apart, so finetune will give it one text in each row")

    def example(rows: int, length: int) -> dict[str, Any]:
        length = min(length, longest)
        lengths = (length - torch.arange(rows)).clamp(min=min(2, length))
        mask = torch.arange(length) < lengths[:, None]
        ids = torch.tensor(words)[torch.randint(len(words), (rows, length))]
        if end is not None:
            ids[torch.arange(rows), lengths - 1] = end
        inputs: dict[str, Any] = {"input_ids": ids.masked_fill(~mask, pad)}
        if packs:
            # transformers finds where documents begin from their positions, but only if there is no mask.
            inputs["position_ids"] = torch.arange(length) % (torch.arange(rows)[:, None] * 3 + 2)
        elif "attention_mask" in arguments:
            inputs["attention_mask"] = mask.long()
        if "token_type_ids" in arguments and "token_type_ids" in tokenizer.model_input_names and task != "causal-lm":
            inputs["token_type_ids"] = torch.zeros_like(ids)
        return inputs | ({"use_cache": False} if "use_cache" in arguments else {})

    if task != "causal-lm":
        check_padding(name, model, example(3, 7))
    limits = Limits(max_length=longest)
    problems = export_graphs(model, example, limits, out)
    # `finetune` fills a classifier's micro-batches up to the limits.
    if task == "causal-lm" and problems:
        raise Refusal(f"the graph does not hold for one row or one token ({problems[0]}); choose another model")
    if task == "causal-lm" and limits.min_length > 1:
        note(f"the graph holds only from {limits.min_length} tokens on, so a shorter micro-batch will be an error")
    tokenizer.save_pretrained(out)
    return {"text": dataclasses.asdict(limits) | settings}


def import_images(name: str, model: Any, module: Any, out: Path) -> dict[str, Any]:
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    settings = image_settings(processor, getattr(model.config, "num_channels", 3))
    argument = next(iter(inspect.signature(module.forward).parameters))
    shape = [settings[key] for key in ["channels", "height", "width"]]
    export_graphs(module, lambda rows, _: {argument: torch.randn(rows, *shape)}, None, out)
    processor.save_pretrained(out)
    return {"image": settings}


def head_of(model: Any, module: Any, task: str, new: set[str]) -> list[str]:
    """Returns the parameters that LoRA trains whole: those that are new, and a classifier's last layers."""
    ids = {id(parameter) for name, parameter in model.named_parameters() if name in new}
    if module is not model:
        ids |= {id(parameter) for parameter in module.get_classifier().parameters()}
    elif task != "causal-lm":
        ids |= {id(one) for one in model.parameters()} - {id(one) for one in model.base_model.parameters()}
    return [name for name, parameter in module.named_parameters() if id(parameter) in ids]


def main(name: str, task: str, out: Path, labels: int | None) -> None:
    model, new = load_model(name, task, load_config(name, labels), labels)
    # A model of timm keeps its own names, so that timm can load the result too.
    module = getattr(model, "timm_model", model)
    out.mkdir()
    is_image = task == "image-classification"
    settings = import_images(name, model, module, out) if is_image else import_text(name, task, model, out)
    weights = save_weights(module, out)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(out)
    if model.can_generate():
        model.generation_config.save_pretrained(out)
    names = [] if task == "causal-lm" else [str(model.config.id2label[at]) for at in range(model.config.num_labels)]
    about = {
        "format": FORMAT,
        "task": task,
        "weights": weights,
        "versions": {"torch": torch.__version__, "transformers": transformers.__version__},
        "labels": names,
        "head": head_of(model, module, task, new),
    }
    (out / "epochflow.json").write_text(json.dumps(about | settings, indent=2) + "\n")


def explain(error: Exception) -> str:
    text = " ".join(str(error).strip().split("\n\n")[0].split())[:600]
    if isinstance(error, Refusal):
        return text
    if isinstance(error, ImportError):
        return f"{text} Install what is missing with {sys.executable} -m pip install, and import again"
    if isinstance(error, OSError):
        return f"cannot load the model: {text}"
    return f"{type(error).__name__}: {text}"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        main(sys.argv[1], sys.argv[2], Path(sys.argv[3]), int(sys.argv[4]) if sys.argv[4:] else None)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:  # noqa: BLE001
        sys.exit("error: " + "".join(one if one.isprintable() else repr(one)[1:-1] for one in explain(error)))
