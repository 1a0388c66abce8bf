"""Seeded logs of made-up runs, healthy or with one planted fault.

Rewards are drawn answer by answer, for prompts of uneven difficulty, so means, spreads and ties agree with each other.
On top of that every curve has autocorrelated, heavy-tailed noise.
"""

import numpy as np
from scipy.signal import lfilter
from scipy.special import expit, logit

RL_FAULTS = (
    "no_signal", "saturated", "dead_reward", "reward_flat", "proxy_wins", "truncation", "length_drift",
    "reference_mismatch", "kl_dominates", "entropy_collapse", "divergence/reward", "divergence/kl", "constant_answer",
    "weights_frozen", "sampler_mismatch", "reward_errors",
)  # fmt: skip
SUPERVISED_FAULTS = (
    "loss_flat", "overfitting", "divergence/loss", "gradient_growth", "gradient_scale", "spike", "nonfinite",
)  # fmt: skip
FAULTS = RL_FAULTS + SUPERVISED_FAULTS
HEALTHY = ("healthy/rl", "healthy/quick", "healthy/supervised")


def simulate(case, seed, steps=None, every=None):
    """A trainer state. By default 30 to 5,000 steps, evenly on a log scale, logged in 30 rows or more."""
    run = Run(case, seed, steps, every)
    supervised = case in SUPERVISED_FAULTS or case == "healthy/supervised"
    columns, held_out = supervised_run(run) if supervised else rl_run(run)
    ends = np.arange(run.every, run.steps + 1, run.every)
    logged = {
        name: values[ends - 1]
        if name in ("grad_norm", "learning_rate")
        else values[: ends[-1]].reshape(len(ends), -1).mean(1)
        for name, values in columns.items()
    }
    rows = [dict(zip(logged, row, strict=True)) for row in np.column_stack(list(logged.values())).tolist()]
    history = [{**row, "step": step} for row, step in zip(rows, ends.tolist(), strict=True)] + held_out
    return {
        "global_step": run.steps,
        "max_steps": run.steps,
        "log_history": sorted(history, key=lambda row: row["step"]),
    }


def rescaled(state, factor=1.0, offset=0.0):
    """The same run with other reward units."""

    def convert(name, value):
        name = name.removeprefix("eval_")
        if not name.startswith("reward") or name.endswith("/errors"):
            return value
        return value * factor + (0 if name.endswith("std") else offset)

    return {**state, "log_history": [{k: convert(k, v) for k, v in row.items()} for row in state["log_history"]]}


class Run:
    def __init__(self, case, seed, steps, every):
        self.case, self.rng = case, np.random.default_rng([seed, *case.encode()])
        self.uniform = self.rng.uniform
        longest = 60 if case == "healthy/quick" else 5000
        self.steps = steps or round(np.exp(self.uniform(np.log(30), np.log(longest))))
        self.every = every or int(self.rng.choice([n for n in (1, 1, 2, 5, 10, 25, 50) if self.steps // n >= 30]))
        self.time = np.linspace(0, 1, self.steps)
        self.correlation = self.uniform(0, 0.6)
        self.onset = self.uniform(0.35, 0.65)

    def noise(self, deviation):
        shocks = self.rng.standard_t(4, self.steps) / 2**0.5
        return deviation * (1 - self.correlation**2) ** 0.5 * lfilter([1], [1, -self.correlation], shocks)

    def jitter(self, deviation):
        return np.exp(self.noise(deviation))

    def progress(self):
        """From 0 to 1: steadily, fast at first, or after a slow start."""
        curve = [
            self.time,
            1 - np.exp(-self.uniform(1.5, 5) * self.time),
            expit((self.time - self.uniform(0.25, 0.6)) * self.uniform(6, 14)),
        ][self.rng.integers(3)]
        return (curve - curve[0]) / (curve[-1] - curve[0])

    def fault(self):
        """From 0 to 1, over a tenth of the run."""
        return np.clip((self.time - self.onset) / 0.1, 0, 1)

    def learning_rate(self):
        warmup = np.minimum(1, self.time / self.uniform(0.01, 0.1))
        return 1e-5 * warmup * [1, 1 - self.time, (1 + np.cos(np.pi * self.time)) / 2][self.rng.integers(3)]

    def evaluations(self):
        return np.unique(np.linspace(0, self.steps, self.rng.integers(7, 21))[1:].astype(int))


def rl_run(run):
    case, rng, uniform, ones = run.case, run.rng, run.uniform, np.ones(run.steps)
    prompts, group = int(rng.choice([4, 8, 16])), int(rng.choice([4, 8, 16]))
    progress, fault = run.progress(), run.fault()
    start = uniform(0.1, 0.45)
    skill = start + uniform(0.25, 0.45) * progress
    form = (first := uniform(0.1, 0.8)) + (0.95 - first) * run.progress()
    unevenness = uniform(0.5, 1.5) * ones  # of the prompts' difficulty; groups tie when it is large
    entropy = uniform(0.3, 2) * (1 - uniform(-0.1, 0.6) * progress)
    length = uniform(80, 500) * (1 + uniform(-0.4, 0.45) * progress)
    cap, cut = 1024, uniform(0, 0.2) * ones
    kl, beta = uniform(0.005, 0.3) * progress, rng.choice([0.001, 0.04])
    rate, commonest, gap, errors = run.learning_rate(), uniform(0.02, 0.4) * ones, uniform(0.005, 0.03), 0.0

    if case in ("reward_flat", "weights_frozen", "kl_dominates", "no_signal", "entropy_collapse", "constant_answer"):
        skill, form = start * ones, first * ones
    match case:
        case "healthy/quick":  # a small task, learned to the end
            skill, form, length = 0.4 + 0.58 * progress, ones, 4 * ones
            entropy, commonest = entropy[0] * (1.03 - progress), 0.2 + 0.3 * progress
        case "no_signal":
            unevenness, form = uniform(25, 60) * ones, ones
        case "saturated":
            skill, form = start + (0.985 - start) * np.minimum(1, run.time / uniform(0.04, 0.15)), ones
        case "dead_reward":
            form = rng.choice([0, 0.0005]) * ones
        case "proxy_wins":
            skill, form = start * ones, 0.05 + 0.9 * progress
        case "truncation":
            cut, length = uniform(0.7, 1) * ones, 0.95 * cap * ones
        case "length_drift" if rng.random() < 0.5:
            length = uniform(200, 500) * (1 - uniform(0.72, 0.9) * fault)
        case "length_drift":
            length, cut = 300 + 600 * fault, 0.02 + 0.35 * fault
        case "reference_mismatch":
            kl = kl + uniform(0.8, 6)
        case "kl_dominates":
            kl, beta = uniform(0.5, 0.8) * np.minimum(1, 5 * run.time) ** 2, 1.0
        case "entropy_collapse" | "constant_answer":
            entropy, unevenness, form = entropy[0] * (1 - 0.95 * fault), unevenness + 40 * fault, ones
            if case == "constant_answer":
                commonest = commonest + (1 - commonest) * np.clip((run.time - 0.3) / 0.1, 0, 1)
        case "divergence/reward":
            skill, form = (0.3 + 0.45 * np.minimum(1, run.time / 0.2)) * (1 - 0.9 * fault), form * (1 - 0.9 * fault)
        case "divergence/kl":
            kl = kl + uniform(8, 100) * fault**3
        case "weights_frozen":
            rate = 0 * ones
        case "sampler_mismatch":
            gap = uniform(0.2, 1)
        case "reward_errors":
            errors = uniform(2, 10)

    def draw(chance, spread):
        # Uneven prompts pull the mean towards one half, which this factor undoes.
        centre = (logit(chance.clip(1e-9, 1 - 1e-9)) + run.noise(0.15)) * np.sqrt(1 + np.pi * spread**2 / 8)
        odds = centre[:, None] + spread[:, None] * rng.normal(size=(run.steps, prompts))
        return (rng.random((run.steps, prompts, group)) < expit(odds)[..., None]).astype(float)

    parts = {"accuracy": draw(skill, unevenness), "format": draw(form, 0.5 * ones)}
    total = parts["accuracy"] + (1 if case == "proxy_wins" else uniform(0.2, 1)) * parts["format"]
    ties = (np.ptp(total, axis=2) == 0).mean(1)
    kl = kl * run.jitter(0.3)
    columns = {
        "loss": beta * kl + rng.choice([0, 0.03]) * run.noise(1),
        "grad_norm": uniform(0.1, 3) * run.jitter(0.35) * np.sqrt(1 - ties),
        "learning_rate": rate,
        "weight_change": 0.3 * rate * run.jitter(0.1),
        "reward": total.mean((1, 2)),
        "reward_std": total.std(2, ddof=1).mean(1) if rng.random() < 0.5 else total.std((1, 2), ddof=1),
        "frac_reward_zero_std": ties,
        "kl": kl,
        "entropy": entropy * run.jitter(0.1),
        "completions/mean_length": np.minimum(cap, length * run.jitter(0.1)),
        "completions/max_length": np.minimum(cap, 3 * length * run.jitter(0.1)).round(),
        "completions/clipped_ratio": rng.binomial(prompts * group, (cut * run.jitter(0.1)).clip(0, 1))
        / (prompts * group),
        "frac_commonest_answer": (commonest * run.jitter(0.03)).clip(0, 1),
        "sampling/sampling_logp_difference/mean": gap * run.jitter(0.2),
        "rewards/accuracy/errors": rng.poisson(errors, run.steps).astype(float),
    }
    for name, values in parts.items():
        columns |= {f"rewards/{name}/mean": values.mean((1, 2)), f"rewards/{name}/std": values.std((1, 2), ddof=1)}
    if case == "reference_mismatch" and run.every > 1:  # logging_first_step; a later row already holds updates
        return columns, [{"step": 1, "kl": kl[0]}]
    return columns, []


def supervised_run(run):
    case, uniform, fault = run.case, run.uniform, run.fault()
    start, pace = uniform(1, 5), uniform(3, 40)
    fit = start * (1 - uniform(0.25, 0.85) * (1 - (1 + pace * run.time) ** -uniform(0.7, 2)))
    if case == "loss_flat":
        fit = np.full(run.steps, start)
    if case == "divergence/loss":
        fit = fit * (1 + uniform(1.5, 5) * fault)
    held_out = 1.05 * fit
    if case == "overfitting":
        late = np.clip((run.time - run.onset) / (1 - run.onset), 0, 1)
        held_out = np.maximum(held_out, held_out[int(run.onset * run.steps)]) * (1 + uniform(0.1, 0.5) * late)
        fit = fit * (1 - 0.5 * late)
    loss = fit * run.jitter(uniform(0.02, 0.12))
    norm = (
        uniform(0.3, 5) * (1 + uniform(-0.6, 1) * run.time + uniform(0, 4) * np.exp(-30 * run.time)) * run.jitter(0.25)
    )
    match case:
        case "gradient_growth":
            norm = norm[-1] * run.jitter(0.25) * uniform(8, 40) ** fault
        case "gradient_scale":
            norm = norm * 65536
        case "spike":
            step = int(run.onset * run.steps) // run.every * run.every - 1
            loss[step], norm[step] = 8 * loss[step], 100 * norm[step]
        case "nonfinite":
            loss[fault > 0] = norm[fault > 0] = np.nan
    wobble = uniform(0.001, 0.01)
    rows = [
        {"step": int(step), "eval_loss": held_out[step - 1] * run.rng.normal(1, wobble)} for step in run.evaluations()
    ]
    return {"loss": loss, "grad_norm": norm, "learning_rate": run.learning_rate()}, rows
