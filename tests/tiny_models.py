"""Tiny Hugging Face models with random weights, and tokenizers and generated data for them. Nothing is downloaded."""

import json
import random
import sys
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers as T
from PIL import Image
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

VOCABULARY = 400
TOPICS = {
    "weather": ["rain", "sunshine", "cloudy", "thunderstorm", "wind", "snowing"],
    "food": ["bread", "soup", "tomatoes", "cheese", "baking", "café"],
    "travel": ["train", "airport", "luggage", "ticket", "Zürich", "journey"],
}
FILLERS = ["the", "a", "of", "is", "it", "very", "not", "and", "today,", "really?"]
ENCODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


def bert(rate, kind=T.BertForSequenceClassification):
    dropout = {"hidden_dropout_prob": rate, "attention_probs_dropout_prob": rate}
    return kind(T.BertConfig(**ENCODER, **dropout, max_position_embeddings=40, num_labels=3))


def bart(rate):
    sizes = {"layers": 1, "ffn_dim": 24, "attention_heads": 4}
    halves = {f"{half}_{name}": size for half in ["encoder", "decoder"] for name, size in sizes.items()}
    tokens = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    shape = {"vocab_size": VOCABULARY, "d_model": 16, "max_position_embeddings": 40}
    return T.BartModel(T.BartConfig(**shape, **halves, **tokens, dropout=rate))


def gpt2(rate):
    shape = {
        "vocab_size": VOCABULARY,
        "n_embd": 16,
        "n_layer": 2,
        "n_head": 4,
        "n_positions": 32,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    return T.GPT2LMHeadModel(T.GPT2Config(**shape, resid_pdrop=rate, embd_pdrop=rate, attn_pdrop=rate))


def llama(rate):
    config = T.LlamaConfig(**ENCODER, num_key_value_heads=2, attention_dropout=rate, max_position_embeddings=64)
    return T.LlamaForCausalLM(config)


def t5(rate):
    shape = {"vocab_size": VOCABULARY, "d_model": 16, "d_ff": 24, "d_kv": 4, "num_layers": 1, "num_heads": 4}
    return T.T5ForConditionalGeneration(T.T5Config(**shape, dropout_rate=rate))


def vit(rate):
    dropout = {"hidden_dropout_prob": rate, "attention_probs_dropout_prob": rate}
    return T.ViTForImageClassification(T.ViTConfig(**ENCODER, **dropout, image_size=32, patch_size=8, num_labels=3))


def resnet(_):
    config = T.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic", num_labels=3)
    return T.ResNetForImageClassification(config)


def rows(count, seed):
    draw = random.Random(seed)
    for _ in range(count):
        topic = draw.choice(list(TOPICS))
        words = [draw.choice(draw.choice([TOPICS[topic], FILLERS])) for _ in range(draw.randint(1, 9))]
        tags = [topic if word in TOPICS[topic] else "O" for word in words]
        other = " ".join(draw.choices(FILLERS, k=draw.randint(1, 12)))
        yield {"text": " ".join(words), "other": other, "label": topic, "tokens": words, "ner_tags": tags}


def word_pieces():
    """Its vocabulary is fixed, since training one breaks ties at random."""
    letters = "abcdefghijklmnopqrstuvwxyz,?"
    words = [word[:5] for words in [*TOPICS.values(), FILLERS] for word in words if word.isascii()]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *[f"##{one}" for one in letters], *words]
    return T.BertTokenizer(vocab={token: id for id, token in enumerate(dict.fromkeys(tokens))})


def byte_pairs():
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=340, show_progress=False, special_tokens=["<end>"], initial_alphabet=alphabet
    )
    tokenizer.train_from_iterator([row["text"] for row in rows(200, 0)], trainer)
    return T.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")


def write_data(folder):
    noise = np.random.default_rng(0)
    for split, count in [("train", 45), ("test", 13)]:
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows(count, split)))
        for at in range(count):
            path = folder / split / list(TOPICS)[at % 3] / f"{at}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            pixels = noise.integers(0, 160, (4, 4, 3)) + 90 * np.eye(3, dtype=int)[at % 3]
            Image.fromarray(pixels.astype(np.uint8)).resize((40 + at % 7, 50 - at % 15)).save(path)


def save(name, folder, rate=0.1):
    """Saves a model, by default with dropout, as people have it, and returns its task and its number of labels."""
    torch.manual_seed(0)
    model, preprocessor, task, labels = {
        "bert": lambda: (bert(rate, T.BertModel), word_pieces(), "text-classification", 3),
        "tagger": lambda: (bert(rate, T.BertModel), word_pieces(), "token-classification", 4),
        "bart": lambda: (bart(rate), word_pieces(), "text-classification", 3),
        "gpt2": lambda: (gpt2(rate), byte_pairs(), "causal-lm", None),
        "llama": lambda: (llama(rate), byte_pairs(), "causal-lm", None),
        "vit": lambda: (vit(rate), T.ViTImageProcessor(size={"height": 32, "width": 32}), "image-classification", 3),
        "resnet": lambda: (resnet(0), T.ConvNextImageProcessor(size={"shortest_edge": 32}), "image-classification", 3),
    }[name]()
    model.save_pretrained(folder)
    preprocessor.save_pretrained(folder)
    return task, labels


if __name__ == "__main__":
    name, rate, model_folder, data_folder = sys.argv[1:]
    T.logging.disable_progress_bar()
    write_data(Path(data_folder))
    task, labels = save(name, model_folder, float(rate))
    print("--task", task, *(["--labels", labels] if labels else []))
