"""Tries more architectures, tiny and with random weights: python more_architectures.py [MODEL_TYPE...].

Each is imported, trained to the same bytes on 1 and 3 workers, and scored by transformers from its result.
It prints the outcomes that docs/hugging-face.md lists, and needs `make build`.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import hugging_face
import tiny_models
import torch
import transformers as T
from PIL import Image

PROGRAMS = Path(__file__).parent.parent / "target/release"
TEXT = tiny_models.ENCODER | {"max_position_embeddings": 64, "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 4, "eos_token_id": 0}
SEQUENCE = {
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_ffn_dim": 24,
    "decoder_ffn_dim": 24,
    "decoder_attention_heads": 4,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
IMAGE = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4, "image_size": 32}
ARCHITECTURES = {
    "text-classification": {
        "distilbert": TEXT | {"hidden_dim": 24},
        "roberta": TEXT,
        "xlm-roberta": TEXT,
        "albert": TEXT | {"embedding_size": 8},
        "electra": TEXT | {"embedding_size": 8},
        "mpnet": TEXT | {"pad_token_id": 1},
        "deberta-v2": TEXT | {"pooler_hidden_size": 16, "relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
        "modernbert": TEXT | {"cls_token_id": 2, "sep_token_id": 3, "local_attention": 8},
        "qwen2": DECODER,
        "bart": TEXT | SEQUENCE,
        "longformer": TEXT | {"attention_window": 8, "sep_token_id": 3},
        "xlnet": {"vocab_size": tiny_models.VOCABULARY, "d_model": 16, "n_layer": 1, "n_head": 4, "d_inner": 24},
    },
    "token-classification": {"t5": TEXT | {"d_ff": 24, "d_kv": 4}},
    "causal-lm": {
        "mistral": DECODER | {"sliding_window": 8},
        "qwen3": DECODER,
        "gemma2": DECODER | {"sliding_window": 8},
        "phi3": DECODER,
        "gpt_neox": DECODER,
        "opt": DECODER | {"ffn_dim": 24, "word_embed_proj_dim": 16, "layerdrop": 0.1},
        "bloom": DECODER,
        "mixtral": DECODER | EXPERTS,
        "mamba": DECODER,
    },
    "image-classification": {
        "convnext": {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2, "drop_path_rate": 0.2},
        "dinov2": IMAGE | {"patch_size": 8},
        "swin": {"image_size": 32, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4},
        "mobilenet_v2": {"depth_multiplier": 0.25, "image_size": 32},
        "regnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "groups_width": 8},
    },
}


def execute(folder, program, arguments):
    done = subprocess.run(
        [PROGRAMS / program, *arguments.split()], check=False, cwd=folder, capture_output=True, text=True, timeout=600
    )
    if done.returncode != 0:
        raise RuntimeError(next(line for line in done.stderr.splitlines() if line.startswith("error")))


def attempt(folder, name, task, settings):
    torch.manual_seed(0)
    kind = T.AutoModelForCausalLM if task == "causal-lm" else T.AutoModel
    kind.from_config(T.AutoConfig.for_model(name, **settings)).save_pretrained(folder / f"{name}-source")
    images = task == "image-classification"
    if images:
        preprocessor = T.ViTImageProcessor(size={"height": 32, "width": 32})
    else:
        preprocessor = tiny_models.byte_pairs() if task == "causal-lm" else tiny_models.word_pieces()
    preprocessor.save_pretrained(folder / f"{name}-source")
    labels = "" if task == "causal-lm" else "--labels 4"
    execute(folder, "epochflow", f"import {name}-source --task {task} {labels} --out {name} --python {sys.executable}")
    train, test = ("train", "test") if images else ("train.jsonl", "test.jsonl")
    for workers in [1, 3]:
        flags = f"--train {train} --eval {test} --epochs 1 --batch-size 8 --lr 1e-3 --micro-batches 4 -w {workers}"
        execute(folder, "finetune", f"--model {name} {flags} --out {name}-{workers}")
    if len({(folder / f"{name}-{workers}/model.safetensors").read_bytes() for workers in [1, 3]}) > 1:
        raise RuntimeError("the bytes differ between 1 and 3 workers")
    theirs = hugging_face.score(folder, f"{name}-1:{task}:{test}")[f"{name}-1"]["loss"]
    ours = json.loads((folder / f"{name}-1/eval.json").read_text())["loss"]
    if abs(ours - theirs) > 1e-5:
        raise RuntimeError(f"the loss is {ours} here, and {theirs} in transformers")


if __name__ == "__main__":
    T.logging.set_verbosity_error()
    T.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        tiny_models.write_data(Path(folder))
        # Pillow rounds a scaled image otherwise, and a random network magnifies that.
        for path in Path(folder).glob("*/*/*.png"):
            Image.open(path).resize((32, 32)).save(path)
        for task, architectures in ARCHITECTURES.items():
            for name in [name for name in architectures if name in (sys.argv[1:] or architectures)]:
                try:
                    attempt(Path(folder), name, task, architectures[name])
                    print(f"{name} ({task}): ran", flush=True)
                except RuntimeError as error:
                    print(f"{name} ({task}): {error!r}", flush=True)
