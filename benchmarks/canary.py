"""How often the canary's test promotes or stops an equal, a worse and a better version, on simulated scores."""

import argparse

import numpy as np

from tunegate.gate.canary import judge_canary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--scores", type=int, default=10_000, help="Scored requests in a trial.")
    options, draw = parser.parse_args(), np.random.default_rng(0)
    print("share  champion  canary  promoted  stopped  median scores until a verdict")
    for share in (0.1, 0.5):
        for rate, gain in ((rate, gain) for rate in (0.6, 0.8, 0.9) for gain in (-0.1, 0, 0.05)):
            results = []
            for _ in range(options.trials):
                arms = draw.random(options.scores) < share
                scores = draw.random(options.scores) < rate + gain * arms
                observed = np.column_stack([arms, np.full(options.scores, share), scores])
                results.append(judge_canary(observed, 0.95))
            better, worse = (np.mean([each.verdict == verdict for each in results]) for verdict in ("better", "worse"))
            needed = np.median([sum(each.counts) if each.verdict else np.inf for each in results])
            print(f"{share:5}  {rate:8}  {rate + gain:6.2f}  {better:8.1%}  {worse:7.1%}  {needed:.0f}", flush=True)


if __name__ == "__main__":
    main()
