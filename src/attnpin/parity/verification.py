"""What `verify` returns."""

from dataclasses import dataclass, field

from attnpin.parity.agreement import Agreement
from attnpin.parity.stock import StockGap


@dataclass(frozen=True)
class Verification:
    """`checks` compares each way of batching with running one sequence at a time."""

    checks: dict[str, Agreement]
    module: str | None = None  # the first whose bits differ
    stock: StockGap | None = None  # None for a model that isn't pinned
    skipped: dict[str, str] = field(default_factory=dict)  # each way that doesn't apply, and why

    @property
    def exact(self) -> bool:
        return all(check.exact for check in self.checks.values())

    @property
    def ok(self) -> bool:
        return self.exact and (self.stock is None or self.stock.ok)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        rows = {
            name: f"{check.share:>6} identical, largest gap {check.largest_gap:.2g}"
            for name, check in self.checks.items()
        }
        rows |= {name: f"skipped: {why}" for name, why in self.skipped.items()}
        if self.stock is not None:
            rows["against stock"] = "relative gap {:.2g}, of {:.2g} allowed".format(*self.stock)
        width = max(map(len, rows))
        lines = [f"{name:<{width}}  {text}" for name, text in rows.items()]
        if self.exact:
            lines.append("Every way gives the same bits.")
        else:
            lines.append(f"The first module whose bits differ is {self.module}.")
        if self.stock is not None and not self.stock.ok:
            lines.append("Pinning changes this model's results by more than rounding does.")
        return "\n".join(lines)
