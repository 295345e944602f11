"""The papers' claims, and an ablation of each option, at a scale that suits two CPU cores.

python benchmarks/papers.py DATA --reference HELD_OUT --out runs/papers

Every budget is in steps, so the results do not depend on the machine's speed. Finished runs in
``--out`` are reused.
"""

import json
from pathlib import Path
from typing import Any

import tyro

from straightflow.cli.process import tune_process

Settings = dict[str, Any]

TEACHER: Settings = {"recipe": "flow-matching", "steps": 4000}
CONSISTENCY: Settings = {"recipe": "consistency", "start": "noise"}
DIRECT = CONSISTENCY | {"next_point": "data"}
BOUNDARY_SCHEDULE = DIRECT | {"pretraining": 0, "boundary_from": 0.5, "steps": 2000}
CONVERGENCE_RUNS: dict[str, Settings] = {
    "consistency-fm": DIRECT,
    "consistency-training": {"recipe": "consistency-training", "pretraining": 0},
    "1-rectified": {"recipe": "flow-matching"},
    "2-rectified": {"recipe": "reflow"},
}
# Runs with init=True start from the teacher's weights.
ASFM: Settings = {"init": True, "recipe": "asfm", "steps": 1200}
SHORT_ASFM = ASFM | {"steps": 400, "batch_size": 8, "pair_memory_batches": 64}
REFLOW = ASFM | {"recipe": "reflow"}
DISTILLED = ASFM | CONSISTENCY

GROUPS: dict[str, dict[str, Settings]] = {
    "convergence": {
        f"{name}-{steps}": settings | {"steps": steps}
        for steps in (400, 1200, 3600)
        for name, settings in CONVERGENCE_RUNS.items()
    },
    "ablation": {
        # 234 is the number of batches that the full-memory and asfm runs generate.
        "offline": REFLOW | {"pair_memory_batches": 234},
        "one-batch": ASFM | {"adversarial": 0, "pair_memory_batches": 1},
        "full-memory": ASFM | {"adversarial": 0},
        "asfm": ASFM,
        "online-reflow": REFLOW | {"pair_memory_batches": 1, "refresh": 1, "solver_nfe": 20},
    },
    "sweeps": {
        **{f"freq-{value}": ASFM | {"refresh": value} for value in (2, 32, 128)},
        **{f"lambda1-{value}": ASFM | {"adversarial": value} for value in (0.01, 1.0)},
        **{f"lambda2-{value}": ASFM | {"lpips": value} for value in (0.1, 1.0)},
    },
    "options": {
        "distilled": DISTILLED,
        "gan": DISTILLED | {"gan": 0.5},
        "ema-target": DISTILLED | {"target": "ema"},
        "straight": BOUNDARY_SCHEDULE,
        "vp": BOUNDARY_SCHEDULE | {"path": "vp"},
        "3-rectified": REFLOW | {"pair_memory_batches": 117, "rectifications": 3},
        "ot-cfm": TEACHER | {"recipe": "ot-cfm"},
    },
    "critics": {
        "no-critic": SHORT_ASFM | {"adversarial": 0},
        "small-critic": SHORT_ASFM,
        "stylegan-t": SHORT_ASFM | {"critic": "stylegan-t"},
    },
}
SOLVERS = [(solver, nfe) for nfe in (2, 6, 16) for solver in ("euler", "bellman")]
SOLVERS += [("heun", 6), ("heun", 16)]


def main(
    data: Path,
    /,
    out: Path,
    reference: Path | None = None,
    groups: tuple[str, ...] = (*GROUPS, "solvers"),
    width: int = 32,
) -> None:
    """
    Args:
        data: Images, in any format that train reads.
        out: The parent directory of the runs.
        reference: Images to score against. Default: the training data.
        groups: The experiments to run.
        width: Channels in the network's first level.
    """
    tune_process()
    from scoring import SAMPLE_COUNT, Scorer

    import straightflow as sf
    from straightflow.data import read_data

    scorer = Scorer(read_data(reference or data).values)

    def train_or_load(name: str, settings: Settings) -> sf.Model:
        if settings.get("init"):
            train_or_load("teacher", TEACHER)
            settings = settings | {"init": out / "teacher"}
        else:
            settings = settings | {"width": width}
        if settings.get("gan") or (settings["recipe"] == "asfm" and settings.get("adversarial", 1)):
            settings = {"critic": "small"} | settings
        return sf.train(data, out=out / name, progress=False, **settings)

    def report_scores(name: str, model: sf.Model, **sampling: Any) -> None:
        scores = scorer(model.sample(SAMPLE_COUNT, seed=0, **sampling).numpy())
        print(json.dumps({"run": name, **sampling, **scores}), flush=True)

    for group in groups:
        if group == "solvers":
            teacher = train_or_load("teacher", TEACHER)
            for solver, nfe in SOLVERS:
                report_scores("teacher", teacher, solver=solver, nfe=nfe)
            continue
        for name, settings in GROUPS[group].items():
            model = train_or_load(name, settings)
            includes_one_step = model.spec.sampler.is_ode and group != "convergence"
            for nfe in (1, 2) if includes_one_step else (2,):
                report_scores(name, model, nfe=nfe)


if __name__ == "__main__":
    tyro.cli(main)
