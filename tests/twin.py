"""A table in plain NumPy. It defines what the native one must do."""

from dataclasses import dataclass, field

import numpy as np

from tf_ps import admission, optimizers


@dataclass
class Part:
    weights: np.ndarray
    updates: int = 0
    state: dict = field(default_factory=dict)


@dataclass
class Row:
    show: float = 0
    click: float = 0
    unseen_days: int = 0
    wide: Part | None = None
    vector: Part | None = None


def step(o, part, g, show):
    rate, state, w = o.learning_rate, part.state, part.weights
    part.updates += 1
    g = np.clip(g, -o.clipvalue, o.clipvalue) if o.clipvalue else g
    w = w - w * (o.weight_decay or 0) * rate
    if isinstance(o, optimizers.SGD):
        v = state["v"] = o.momentum * state.get("v", 0) - rate * g
        w = w + (o.momentum * v - rate * g if o.nesterov else v)
    elif isinstance(o, optimizers.Adagrad):
        state["sum"] = state.get("sum", o.initial_accumulator_value) + g * g
        w = w - rate * g / np.sqrt(state["sum"] + o.epsilon)
    elif isinstance(o, optimizers.Adam):
        m = state["m"] = o.beta_1 * state.get("m", 0) + (1 - o.beta_1) * g
        v = state["v"] = o.beta_2 * state.get("v", 0) + (1 - o.beta_2) * g * g
        if o.amsgrad:
            v = state["most"] = np.maximum(state.get("most", 0), v)
        rate *= np.sqrt(1 - o.beta_2**part.updates) / (1 - o.beta_1**part.updates)
        w = w - rate * m / (np.sqrt(v) + o.epsilon)
    elif isinstance(o, optimizers.Ftrl):
        before = state.get("sum", o.initial_accumulator_value)
        state["sum"] = before + g * g
        old, new = before**-o.learning_rate_power, state["sum"] ** -o.learning_rate_power
        shrunk = g + 2 * o.l2_shrinkage_regularization_strength * w
        z = state["z"] = state.get("z", 0) + shrunk - (new - old) / rate * w
        l1 = o.l1_regularization_strength
        w = (np.clip(z, -l1, l1) - z) / ((new + o.beta) / rate + 2 * o.l2_regularization_strength)
    else:
        h = g / show if o.per_show and show > 0 else g
        w = w - rate * h * np.sqrt(o.initial_g2sum / (o.initial_g2sum + state.get("sum", 0)))
        state["sum"] = state.get("sum", 0) + (h * h if o.per_weight else np.mean(h * h))
    part.weights = np.clip(w, *o.bounds) if o.bounds else w


class Twin:
    def __init__(self, table, first_values):
        self.table, self.first_values, self.rows = table, first_values, {}
        self.cut = int(table.wide)
        self.left = np.ones(self.cut + table.dim)  # of the first values, after dense decay

    def first(self, key):
        return self.first_values(key) * self.left

    def clear(self):
        self.rows.clear()
        self.left[:] = 1

    def decay_every_row(self, parts):
        factors = np.ones_like(self.left)
        for optimizer, columns in parts:
            if optimizer:
                factors[columns] = 1 - optimizer.learning_rate * optimizer.dense_decay
        self.left *= factors
        for row in self.rows.values():
            for part, (_, columns) in zip((row.wide, row.vector), parts, strict=True):
                if part:
                    part.weights = part.weights * factors[columns]

    def score(self, row):
        return np.float32(0.1 * (row.show - row.click) + row.click)

    def read(self, key, training):
        out = np.zeros(self.cut + self.table.dim)
        if key == self.table.padding_id:
            return out
        if training and self.table.admission is None:
            out[:] = self.first(key)
        row = self.rows.get(key, Row())
        if row.wide:
            out[: self.cut] = row.wide.weights
        if row.vector:
            out[self.cut :] = row.vector.weights
        return out

    def push(self, keys, gradients, shows, clicks):
        keys = np.array(keys, np.uint64)
        sums = {
            key: gradients[keys == key].sum(0)
            for key in map(int, keys)
            if key != self.table.padding_id
        }
        parts = (
            (self.table.wide_optimizer, slice(self.cut)),
            (self.table.optimizer, slice(self.cut, None)),
        )
        for optimizer, columns in parts:
            if optimizer and optimizer.clipnorm and sums:
                norm = np.linalg.norm([g[columns] for g in sums.values()])
                for g in sums.values():
                    g[columns] *= optimizer.clipnorm / max(norm, optimizer.clipnorm)
        self.decay_every_row(parts)
        for key, g in sums.items():
            self.update(key, g, shows[keys == key].sum(), clicks[keys == key].sum())

    def update(self, key, g, show, click):
        row, policy = self.rows.setdefault(key, Row()), self.table.admission
        row.show, row.click, row.unseen_days = row.show + show, row.click + click, 0
        first = self.first(key)
        waits = isinstance(policy, admission.Count) and row.show < policy.shows
        if not waits:
            row.wide = row.wide or Part(first[: self.cut])
        if row.wide and self.cut:
            step(self.table.wide_optimizer, row.wide, g[: self.cut], show)
        if not row.vector and isinstance(policy, admission.ScoreThreshold):
            if self.score(row) >= policy.score:
                row.vector = Part(first[self.cut :])
        elif row.vector or not waits:
            row.vector = row.vector or Part(first[self.cut :])
            step(self.table.optimizer, row.vector, g[self.cut :], show)

    def assign(self, keys, rows):
        for key, weights in zip(keys, rows, strict=True):
            if key != self.table.padding_id:
                row = self.rows.setdefault(key, Row())
                row.wide, row.vector = Part(weights[: self.cut]), Part(weights[self.cut :])
                row.unseen_days = 0

    def shrink(self):
        retention = self.table.retention
        for key, row in list(self.rows.items()):
            row.show, row.click = row.show * retention.decay, row.click * retention.decay
            row.unseen_days += 1
            too_low = self.score(row) < np.float32(retention.min_score)
            if too_low or row.unseen_days > retention.max_unseen_days:
                del self.rows[key]
