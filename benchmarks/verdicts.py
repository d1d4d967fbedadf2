"""How often useless features get a verdict of `gain` or `loss`. From the repository's root:

python -m benchmarks.verdicts [--trials 200] [--first-seed 0]

It prints the counts so far after every few trials.
"""

import argparse
from collections import Counter
from typing import Any

from reslens.storage.run_summary import Outcome
from reslens.tasks.analysis.feature_gain import LAYERS, STATES, judge, obstacle
from reslens.tasks.classify.classifiers import CLASSIFIERS
from reslens.tasks.classify.cross_validation import cross_validate
from reslens.tasks.classify.units import Units
from reslens.tasks.signals.traces import Traces
from tests.synthetic import synthetic_run

N_LAYERS = 6
# In each, the layers and states know nothing of a new answer's label that the final one does not.
SCENARIOS: dict[str, dict[str, Any]] = {
    "300 answers, a telling final layer": {"n": 300},
    "100 answers, random labels": {"n": 100, "final_signal": 0},
    "600 answers in 30 groups, which mark the layers": {"n": 600, "groups": 30, "group_effect": 1},
    "200 answers, random labels, probes on random states": {
        "n": 200,
        "final_signal": 0,
        "states": (1, 2),
        "state_signal": 0,
        "width": 100,
    },
}


def simulated_outcome(seed: int, scenario: dict[str, Any]) -> Outcome:
    run = synthetic_run(n_layers=N_LAYERS, seed=seed, layer_signal=0, **scenario)
    units = Units.of(Traces.of_run(run.info, run.rows))
    contrast = STATES if units.states else LAYERS
    if blocked := obstacle(units, contrast):
        return blocked.outcome
    classifiers = {name: CLASSIFIERS[name] for name in (contrast.plainer, contrast.richer)}
    draws = cross_validate(units, classifiers)
    return judge(units, draws[contrast.plainer], draws[contrast.richer], contrast.subject).outcome


def main() -> None:
    parser = argparse.ArgumentParser(description="Simulate verdicts on useless features.")
    parser.add_argument("--trials", type=int, default=200, help="for each scenario")
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    outcomes: dict[str, Counter[Outcome]] = {name: Counter() for name in SCENARIOS}
    for trial in range(1, options.trials + 1):
        for name, scenario in SCENARIOS.items():
            outcomes[name][simulated_outcome(options.first_seed + trial, scenario)] += 1
        if trial % 5 == 0 or trial == options.trials:
            print("\n| runs | trials | `gain` | `loss` |\n| --- | --- | --- | --- |")
            for name, counts in outcomes.items():
                print(f"| {name} | {trial} | {counts['gain']} | {counts['loss']} |", flush=True)


if __name__ == "__main__":
    main()
