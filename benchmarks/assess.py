"""How often `assess` calls a harmful result sound, and how often it flags a good one."""

from collections import defaultdict

import click
import numpy as np

import tvarray as tva
from assess_cases import generate_case
from common import print_header, print_row

#: A result is harmful if it loses this many dB. A default result that gains as many is good.
MIN_GAIN_DIFFERENCE = 1


def assess_case(case):
    """Yield the row name and the assessment of each harmful or good result.

    `assess` receives the noise that the method assumed, so that it shares the method's error.
    """
    for method, (result, noise) in case.results.items():
        gain = case.compute_gain(result)
        if gain < -MIN_GAIN_DIFFERENCE:
            name = f"Harmful: {method}"
        elif gain > MIN_GAIN_DIFFERENCE and method == "`denoise`":
            name = f"Good: {method}"
        else:
            continue
        sigma = tva.Noise(**noise) if noise else None
        yield name, tva.assess(case.image, result, sigma=sigma, channel_axis=0)


@click.command()
@click.option("--cases", "case_count", type=int, default=400, show_default=True)
@click.option("--seed", type=int, default=2, show_default=True, help="Seed 1 is the training set.")
def main(case_count, seed):
    """Assess results of single planes of generated scenes, without a repeat."""
    flags = defaultdict(list)
    for index in range(case_count):
        for name, assessment in assess_case(generate_case([seed, index])):
            row = assessment.looks_like_noise, assessment.verdict == "uncertain"
            for key in [name, "Harmful: all"] if name.startswith("Harmful") else [name]:
                flags[key].append([*row, assessment.is_worse_than_input])
    print_header("Results", "Count", "Sound", "Uncertain", "`is_worse_than_input`")
    for name, rows in sorted(flags.items()):
        print_row(name, str(len(rows)), *(f"{rate:.1%}" for rate in np.mean(rows, axis=0)))


if __name__ == "__main__":
    main()
