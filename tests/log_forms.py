"""Writes the rows of a trainer state in the other forms in which people have their logs."""

import csv
import io
import json
import math


def bar(step, total, seconds=None):
    seconds = step if seconds is None else seconds
    times = f"{seconds // 60:02}:{seconds % 60:02}<{'09:09,  1.00s/it' if step else '?, ?it/s'}"
    return f"{100 * step // total:3}%|{'█' * (10 * step // total):10}| {step}/{total} [{times}]"


def printed(row, version=5):
    """A row as that version of transformers prints it."""
    row = {name: value for name, value in row.items() if name not in ("step", "total_flos")}
    if version == 5:
        return str({name: f"{value:.4g}" if isinstance(value, float) else value for name, value in row.items()})
    return str(row | ({"epoch": round(row["epoch"], 2)} if "epoch" in row else {}))


def console(rows, total, capture="terminal", version=5):
    """The console of a run that reached its last row. Rows that go back to an earlier step are a restart."""
    parts, held, done = [f"Map: {bar(500, 500, 4000)}\n\r{bar(0, total)}"], [], 0
    for row in rows:
        parts += [f"\r{bar(step, total)}" for step in range(done + 1, row["step"] + 1)]
        done, line = row["step"], printed(row, version) + "\n"
        is_held_out = "eval_loss" in row
        parts += [f"\n\r{bar(0, 7)}\x1b[A\n\r{bar(7, 7, 0)}\x1b[A\n\r     \r\x1b[A"] * is_held_out
        held += [line]
        if capture == "pasted":
            parts = [*parts[:-1], f"\n{bar(done, total)}\n{line}"] if is_held_out else [*parts, f"\n{line}"]
        elif capture == "buffered":
            parts += [f"\r      \r\r{bar(done, total)}", "".join(held) * (len(held) % 9 == 0)]
            held = held if len(held) % 9 else []
        else:
            parts += [f"\r      \r{line}\r{bar(done, total)}"]
    if capture in ("wandb", "stdout"):
        return f"{bar(done, total)}\n" * (capture == "wandb") + "".join(held)
    return "".join(parts + held * (capture == "buffered"))


def llamafactory(rows, total):
    names = {"loss": "loss", "eval_loss": "eval_loss", "rewards/accuracies": "accuracy", "learning_rate": "lr"}
    return "".join(
        json.dumps({"current_steps": row["step"], "total_steps": total} | {names[n]: row.get(n) for n in names}) + "\n"
        for row in rows
    )


def swift(rows, total):
    lines = [without_step(row) | {"global_step/max_steps": f"{row['step']}/{total}", "eta": "1m 3s"} for row in rows]
    return "".join(json.dumps(line) + "\n" for line in [*lines, {"best_metric": None, "log_history": rows}])


def verl(rows, number="np.float64({})"):
    names = {"reward": "critic/score/mean", "entropy": "actor/entropy_loss", "learning_rate": "actor/lr"}
    names |= {"kl": "actor/kl_loss", "grad_norm": "actor/grad_norm", "loss": "actor/pg_loss"}
    names |= {"eval_reward": "val-core/openai/gsm8k/acc/mean@1"}
    lines = ["Total training steps: 900"]
    for row in rows:
        metrics = [f"{names[name]}:{number.format(value)}" for name, value in row.items() if name in names]
        lines += [" - ".join([f"step:{row['step']}", "timing_s/step:8", *metrics]), "Next step: add 2 - 1"]
    return "".join(f"\x1b[36m(TaskRunner pid=1)\x1b[0m {line}\n" for line in lines)


def tracker_name(name):
    return f"eval/{name[5:]}" if name.startswith("eval_") else f"train/{name}"


def wandb_csv(runs, axis="train/global_step"):
    table = {}
    for run, rows in runs.items():
        for row in rows:
            for name, value in without_step(row).items():
                column, value = f"{run} - {tracker_name(name)}", "NaN" if value is None or math.isnan(value) else value
                table.setdefault(row["step"], {}).update({column: value, f"{column}__MIN": -9, f"{column}__MAX": 9})
    columns = dict.fromkeys([axis, *(column for cells in table.values() for column in cells)])
    writer = csv.DictWriter(text := io.StringIO(), columns, quoting=csv.QUOTE_ALL, lineterminator="\n")
    writer.writeheader()
    writer.writerows({axis: step} | table[step] for step in sorted(table))
    return text.getvalue()


def write_events(folder, rows, started=1):
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    folder.mkdir(parents=True, exist_ok=True)
    with (file := folder / f"events.out.tfevents.{started}.host").open("wb") as stream:
        (writer := RecordWriter(stream)).write(Event(wall_time=1, file_version="brain.Event:2").SerializeToString())
        for row in rows:
            for name, value in without_step(row).items():
                event = Event(step=row["step"])
                event.summary.value.add(tag=tracker_name(name), simple_value=math.nan if value is None else value)
                writer.write(event.SerializeToString())
    return file


def without_step(row):
    return {name: value for name, value in row.items() if name != "step"}
