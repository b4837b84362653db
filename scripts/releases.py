"""Builds each release's examples and pipelines, unchanged, against today's crate, and runs their `--help`.

The arguments are the cargo command that builds the checkout. rustc then links the programs with that command's
libraries: a package of their own would be another workspace, for which cargo would compile epochflow again. Nothing is
written to the checkout but what cargo builds.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

CHECKOUT = Path(__file__).resolve().parent.parent
RELEASES = ["bafeaf946490d91cd930bdf8f80c213ca462df0e"]
HELP_SECONDS = 60

Json = dict[str, Any]


@dataclass
class Build:
    """Cargo's messages about today's libraries and their build scripts."""

    libraries: list[Json]
    scripts: list[Json]


def output_of(*command: object, directory: Path = CHECKOUT) -> bytes:
    words = list(map(str, command))
    ended = subprocess.run(words, check=False, cwd=directory, stdout=subprocess.PIPE)
    if ended.returncode != 0:
        sys.exit(f"error: `{' '.join(words)}` failed")
    return ended.stdout


def check_history() -> None:
    for commit in RELEASES:
        if subprocess.run(["git", "cat-file", "-e", f"{commit}^{{tree}}"], check=False, cwd=CHECKOUT).returncode != 0:
            sys.exit(f"error: the released commit {commit} is not in this clone; run `git fetch --unshallow`")


def build_checkout(cargo: list[str]) -> Build:
    # With an example, cargo chooses the dependencies' features as it does for the tests.
    lines = output_of(*cargo, "--example", "quickstart", "--message-format", "json-render-diagnostics").splitlines()
    messages = [json.loads(line) for line in lines]
    return Build(
        libraries=[one for one in messages if any(name.endswith(".rlib") for name in one.get("filenames", []))],
        scripts=[one for one in messages if one["reason"] == "build-script-executed"],
    )


def unpack(commit: str, directory: Path) -> Json:
    """Returns the release's `epochflow` package, as `cargo metadata` describes it."""
    archive = directory / "release.tar"
    output_of("git", "archive", "--output", archive, commit)
    output_of("tar", "--extract", "--file", archive, directory=directory)
    metadata = output_of("cargo", "metadata", "--no-deps", "--format-version", 1, directory=directory)
    packages: list[Json] = json.loads(metadata)["packages"]
    return next(package for package in packages if package["name"] == "epochflow")


def series(version: str) -> list[str]:
    """Returns the numbers that compatible versions have in common, of a version or a requirement."""
    numbers = version.lstrip("^=").split(".")
    return numbers[:2] if numbers[0] == "0" else numbers[:1]


def find_library(build: Build, name: str, requirement: str | None) -> Path | None:
    def matches(library: Json) -> bool:
        version = library["package_id"].rpartition("#")[2].rpartition("@")[2]
        return library["target"]["name"] == name and (requirement is None or series(version) == series(requirement))

    # A crate that a build script uses too is built twice, and the copy for that is not optimised.
    found = sorted(filter(matches, build.libraries), key=lambda library: library["profile"]["opt_level"] == "0")
    return next((Path(file) for library in found for file in library["filenames"] if file.endswith(".rlib")), None)


def link_flags(build: Build, package: Json) -> list[str]:
    """A dependency that today's build lacks is left out, so a program that names it fails to compile."""
    wanted = {one["name"].replace("-", "_"): one["req"] for one in package["dependencies"]} | {"epochflow": None}
    flags = [f"--extern={name}={file}" for name in wanted if (file := find_library(build, name, wanted[name]))]
    directories = {Path(file).parent for library in build.libraries for file in library["filenames"]}
    flags += [f"-Ldependency={directory}" for directory in directories]
    flags += [f"-L{path}" for script in build.scripts for path in script["linked_paths"]]
    libtorch = dict(pair for script in build.scripts for pair in script["env"])["EPOCHFLOW_LIBTORCH"]
    return [*flags, f"-Clink-arg=-Wl,-rpath,{libtorch}/lib"]


def check_program(package: Json, target: Json, flags: list[str]) -> bool:
    directory = Path(package["manifest_path"]).parent
    name = target["name"]
    program = directory / f"{name}.program"
    variables = os.environ | {
        "CARGO_MANIFEST_DIR": str(directory),
        "CARGO_PKG_NAME": package["name"],
        "CARGO_PKG_VERSION": package["version"],
    }
    # A later release may deprecate what an earlier one's programs use.
    rustc = ["rustc", target["src_path"], f"--edition={target['edition']}", "--cap-lints=allow", "-o", program, *flags]
    # It runs in the checkout, so that rustup chooses the toolchain that built the libraries.
    ended = subprocess.run(rustc, check=False, cwd=CHECKOUT, env=variables, capture_output=True, text=True)
    if ended.returncode != 0:
        print(f"FAILED  {name} does not compile:\n{ended.stderr}", flush=True)
        return False
    # Flags can clash only when they are parsed.
    ended = subprocess.run(
        [program, "--help"], check=False, cwd=directory, capture_output=True, text=True, timeout=HELP_SECONDS
    )
    program.unlink()
    if ended.returncode != 0 or "Usage:" not in ended.stdout:
        print(f"FAILED  {name} --help ended with status {ended.returncode}:\n{ended.stderr}", flush=True)
        return False
    print(f"ok      {name}", flush=True)
    return True


def check_release(commit: str, build: Build) -> bool:
    print(f"The programs of {commit}:", flush=True)
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary).resolve()
        package = unpack(commit, directory)
        # What is in `src` belongs to the crate, and may use its private parts.
        programs = [
            target
            for target in package["targets"]
            if target["kind"] in (["bin"], ["example"]) and directory / "src" not in Path(target["src_path"]).parents
        ]
        flags = link_flags(build, package)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            passed = list(pool.map(lambda target: check_program(package, target, flags), programs))
    return bool(passed) and all(passed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cargo", nargs=argparse.PARSER, help="such as: cargo build --release")
    cargo = parser.parse_args().cargo
    check_history()
    build = build_checkout(cargo)
    failed = [commit for commit in RELEASES if not check_release(commit, build)]
    if failed:
        sys.exit(f"error: today's crate breaks programs of {', '.join(failed)}; restore what they use")
    print("All checks passed.")


if __name__ == "__main__":
    main()
