"""The rows of compare.py's table, and their verdicts."""

from dataclasses import dataclass
from statistics import median

from speed.limits import Limits
from speed.turns import ratios, with_spread
from speed.work import Work

COLUMNS = ["Work", "Tokens a second", "Against", "Its rate", "Ratio", "At least", "Aim", "Verdict"]
COLUMNS += ["Share of the limit"]


@dataclass(frozen=True)
class Target:
    least: float
    aim: float | None = None
    or_share: float | None = None  # of the limit, which meets the target whatever the ratio


@dataclass(frozen=True)
class Row:
    title: str
    rates: list[float]
    rival: str
    rival_rates: list[float]
    target: Target | None
    token_work: Work

    def cells(self, limits: Limits) -> list[str]:
        measured = ratios(self.rates, self.rival_rates)
        share = median(self.rates) * limits.least_seconds(self.token_work)
        return [
            self.title,
            with_spread(self.rates, ",.1f"),
            self.rival,
            f"{median(self.rival_rates):,.1f}",
            with_spread(measured),
            *(judge(self.target, median(measured), share) if self.target else ["", "", ""]),
            f"{share:.0%} of {limits.bound(self.token_work)}",
        ]


def judge(target: Target, ratio: float, share: float) -> list[str]:
    least = f"{target.least}" + (f", or {target.or_share:.0%}" if target.or_share else "")
    if target.aim and ratio >= target.aim:
        verdict = "Met, with the aim"
    elif ratio >= target.least or (target.or_share and share >= target.or_share):
        verdict = "Met"
    else:
        verdict = "**Missed**"
    return [least, str(target.aim or ""), verdict]


def markdown(columns: list[str], rows: list[list[str]]) -> str:
    head, *body = (f"| {' | '.join(cells)} |" for cells in [columns, *rows])
    return "\n".join([head, "|---" * len(columns) + "|", *body])
