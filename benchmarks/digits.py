"""Runs the diffusion example, has a classifier read its pictures, and then runs it with the captions shuffled."""

import argparse
import random
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import cross_val_score
from sklearn.svm import SVC

import tunegate
from tunegate.methods.diffusion.samples import draw_grid
from tunegate.methods.diffusion.tunegate_picture import ImageGenerator

_PROMPTS = [f"the digit {name}" for name in "zero one two three four five six seven eight nine".split()]
_EACH = 20


def read(generator: ImageGenerator) -> None:
    digits, classifier = load_digits(), SVC(gamma=0.001)
    accuracy = cross_val_score(classifier, digits.data, digits.target).mean()
    pictures = [
        generator.generate(prompt, seed=seed) for seed, prompt in enumerate(np.repeat(_PROMPTS, _EACH).tolist())
    ]
    pixels = np.stack([np.asarray(picture.convert("L")).flatten() * (16 / 255) for picture in pictures])
    right = classifier.fit(digits.data, digits.target).predict(pixels) == np.repeat(range(10), _EACH)
    print(f"The classifier reads {accuracy:.1%} of real digits, and the prompted one in {right.sum()} of {len(right)}.")


def run(config: Path) -> None:
    started = time.perf_counter()
    outcome = tunegate.run("digits", config=config)
    print(outcome.sentence(), *outcome.reasons[1:], sep="\n  ")
    print(f"The run took {time.perf_counter() - started:.0f} s. {outcome.training}", flush=True)


def shuffle_captions(listing: Path) -> None:
    header, *rows = listing.read_text().splitlines()
    files, captions = zip(*(row.split(",") for row in rows), strict=True)
    shuffled = map(",".join, zip(files, random.Random(0).sample(captions, len(captions)), strict=True))
    listing.write_text("\n".join([header, *shuffled]) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="A new one, for the project and for grid.png.")
    folder = parser.parse_args().folder
    subprocess.run([sys.executable, "-m", "tunegate", "init", folder, "--example", "diffusion"], check=True)
    run(config := folder / "pipelines.yaml")
    generator = ImageGenerator.open(tunegate.resolve("digits", config=config))
    draw_grid(generator, _PROMPTS).save(folder / "grid.png")
    read(generator)
    shuffle_captions(folder / "examples/digits/metadata.csv")
    run(config)


if __name__ == "__main__":
    main()
