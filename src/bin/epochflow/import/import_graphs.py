"""Exports a module's training and evaluation graphs, and checks them against the module at other shapes."""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import logging
import math
import sys
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

# It returns the module's named arguments for a number of rows and a length.
Example = Callable[[int, int], dict[str, Any]]

# The sizes differ from each other and from usual widths, so that no two are taken for equal.
EXPORTED_SHAPE = (3, 11)
CHECKED_SHAPE = (5, 19)
# Guards are tried on every length below this.
TRIED_SIZES = 8192


class Refusal(Exception):
    """Its message says what is wrong, and what to do."""


@dataclass
class Limits:
    """The shapes of text that both graphs hold for."""

    max_length: int
    min_length: int = 1
    min_rows: int = 1


def note(text: str) -> None:
    print(f"note: {text}", file=sys.stderr)


def export_graphs(module: torch.nn.Module, example: Example, limits: Limits | None, out: Path) -> list[str]:
    """Writes train.pt2 and eval.pt2, and narrows `limits` to what both hold for. Images have no limits.

    It returns what went wrong with one row or one token.
    """
    problems = []
    for name, training in [("train", True), ("eval", False)]:
        module.train(training)
        inputs = example(*EXPORTED_SHAPE)
        program = export(module, inputs, dynamic=1 if limits is None else 2)
        whole = out / "whole.pt2"
        torch.export.save(program, whole)
        guards = copy_without_weights(whole, out / f"{name}.pt2")
        whole.unlink()
        check_guards(guards, inputs, limits)
        if limits:
            limits.min_length = max(limits.min_length, least_length(program))
        rows, length = CHECKED_SHAPE
        compare(module, program, example(rows, min(length, limits.max_length if limits else length)), name)
        compare(module, program, example(2, max(2, limits.min_length if limits else 2)), name)
        # An export takes every size to be at least 2, and may assert that of a size which follows from it.
        if limits and (problem := problem_with(module, program, example(1, EXPORTED_SHAPE[1]), name)):
            limits.min_rows = 2
            problems.append(problem)
        if limits and limits.min_length == 1 and (problem := problem_with(module, program, example(2, 1), name)):
            limits.min_length = 2
            problems.append(problem)
    return problems


def export(module: torch.nn.Module, inputs: dict[str, Any], dynamic: int) -> torch.export.ExportedProgram:
    sizes = dict.fromkeys(range(dynamic), torch.export.Dim.DYNAMIC)
    shapes = {name: sizes if isinstance(value, torch.Tensor) else None for name, value in inputs.items()}
    logging.disable(logging.ERROR)
    try:
        # A failed export prints the whole graph so far.
        with contextlib.redirect_stderr(io.StringIO()):
            return torch.export.export(module, (), inputs, dynamic_shapes=shapes)
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise Refusal(
            f"torch.export cannot follow {type(module).__name__} for any number of rows and any length ({cause}); "
            "choose a model that does not branch on its data or its sizes"
        ) from error
    finally:
        logging.disable(logging.NOTSET)


def copy_without_weights(whole: Path, copy: Path) -> list[str]:
    """Leaves out the weights, which both graphs share, and the pickled inputs. Returns the graph's guards."""
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(copy, "w") as target:
        for entry in source.namelist():
            if "/data/weights/weight_" not in entry and "/data/sample_inputs/" not in entry:
                target.writestr(zipfile.ZipInfo(entry), source.read(entry))
        return list(json.loads(source.read("whole/models/model.json")).get("guards_code", []))


def check_guards(guards: list[str], inputs: dict[str, Any], limits: Limits | None) -> None:
    """Refuses a graph that holds only for some sizes, unless those are a range of lengths."""
    # An export takes no size to be 1, a derived one included. Runs pass over those guards, and `compare` tries them.
    compiled = {guard: compile(guard, "guard", "eval") for guard in guards if not guard.endswith("!= 1")}

    def failing(*sizes: int) -> str | None:
        def resized(value: Any) -> Any:
            shape = [*sizes[: 1 if limits is None else 2], *value.shape[1 if limits is None else 2 :]]
            return torch.empty(shape, device="meta")

        given = {name: resized(value) if isinstance(value, torch.Tensor) else value for name, value in inputs.items()}
        scope = {"L": given, "torch": torch, "math": math}
        return next((guard for guard, code in compiled.items() if not eval(code, scope)), None)

    rows, length = EXPORTED_SHAPE
    if guard := next(filter(None, (failing(size, length) for size in range(2, 1025))), None):
        raise Refusal(f"the graph holds only where {guard}; choose a model that takes any number of rows")
    if limits is None:
        return
    if failing(rows, 2):
        limits.min_length = 3
    for size in [*range(3, min(limits.max_length, TRIED_SIZES)), limits.max_length]:
        if guard := failing(rows, size):
            if size <= 2 * length:
                raise Refusal(f"the graph holds only where {guard}; choose a model that takes any length")
            limits.max_length = min(size, TRIED_SIZES) - 1
            note(f"texts are limited to {limits.max_length} tokens, since the graph holds only where {guard}")
            return


def least_length(program: torch.export.ExportedProgram) -> int:
    """Returns the length from which a graph holds. Every range starts at 2 or more, yet a graph from 2 runs on 1 too."""
    ids = next(node for node in program.graph.nodes if node.name == "input_ids").meta["val"]
    least = int(program.range_constraints[ids.shape[1].node.expr].lower)
    return least if least > 2 else 1


def compare(module: torch.nn.Module, program: torch.export.ExportedProgram, inputs: dict[str, Any], mode: str) -> None:
    def logits(run: Callable[..., Any]) -> torch.Tensor:
        buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            output = run(**inputs)
            for buffer, before in buffers:
                buffer.copy_(before)
        return torch.as_tensor(getattr(output, "logits", output))

    expected = logits(module)
    found = logits(program.module(check_guards=False))
    scale = float(expected.abs().max())
    if found.shape != expected.shape or not torch.allclose(found, expected, rtol=1e-4, atol=1e-4 * scale):
        shape = tuple(next(iter(inputs.values())).shape)
        raise Refusal(f"the {mode} graph differs from the model at the shape {shape}; choose another model")


def problem_with(
    module: torch.nn.Module, program: torch.export.ExportedProgram, inputs: dict[str, Any], mode: str
) -> str | None:
    try:
        compare(module, program, inputs, mode)
    except (RuntimeError, IndexError, Refusal) as error:
        return " ".join(str(error).split(";")[0].split())[:300]
    return None


def save_weights(module: torch.nn.Module, out: Path) -> str:
    """Writes each tensor once, under its first name, and returns a hash of the file."""
    first_names: dict[int, str] = {}
    state = module.state_dict(keep_vars=True)
    for name, tensor in state.items():
        first_names.setdefault(id(tensor), name)
    path = out / "model.safetensors"
    save_file({name: state[name].detach().contiguous() for name in first_names.values()}, path, {"format": "pt"})
    # safetensors leaves a file that only its owner can read.
    path.chmod((out / "train.pt2").stat().st_mode)
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for piece in iter(lambda: file.read(1 << 20), b""):
            digest.update(piece)
    return digest.hexdigest()[:16]
