"""The ways to write a number within a schema's bounds, as a terminal of llguidance's Lark.

llguidance's own patterns let in `0` where a number must be above 0, and keep `0.50` from ending.
In a terminal, `A & B` matches what both do, and `~A` what `A` does not.
"""

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

MAX_PLACES = 20  # more than a float holds. With no limit, `0.000…` might never get above 0.
MAX_FRACTIONS = 1024
_WHOLE = "(0|[1-9][0-9]*)"
_POWERS = {k: Fraction(10) ** k for k in range(-307, 309)}  # those that a float holds


def exact(number: float) -> Fraction:
    """The decimal that was written, so that 0.3 is three times 0.1."""
    return Fraction(repr(number))


@dataclass(frozen=True)
class Numbers:
    """The multiples of `step` from `low` to `high`, both included. None stands for no limit."""

    low: Fraction | None
    high: Fraction | None
    step: Fraction | None

    @classmethod
    def of(cls, schemas: list[dict[str, Any]]) -> "Numbers":
        """The numbers that all of these schemas allow."""
        lows = _bounds(schemas, "minimum", "exclusiveMinimum", math.inf)
        highs = _bounds(schemas, "maximum", "exclusiveMaximum", -math.inf)
        numbers = cls(max(lows, default=None), min(highs, default=None), None)
        for schema in schemas:
            if "multipleOf" in schema:
                numbers = numbers.multiples(exact(schema["multipleOf"]))
        return numbers

    def multiples(self, step: Fraction) -> "Numbers":
        """Those that are also multiples of this step."""
        if self.step:
            step *= (self.step / step).numerator
        low = None if self.low is None else math.ceil(self.low / step) * step
        high = None if self.high is None else math.floor(self.high / step) * step
        return Numbers(low, high, step)

    def __bool__(self) -> bool:
        return self.low is None or self.high is None or self.low <= self.high

    def schema(self, kind: str) -> dict[str, Any]:
        limits = {"minimum": self.low, "maximum": self.high, "multipleOf": self.step}
        return {"type": kind} | {key: float(x) for key, x in limits.items() if x is not None}

    def integers(self) -> str | None:
        """Their terminal with no fraction, whatever the step. None if there are none."""
        return self.multiples(Fraction(1))._within(f"/{_WHOLE}/")

    def decimals(self) -> str | None:
        """Their terminal, if `has_pattern`. None if there are none."""
        if self.step:
            return self._within(rf"/{_WHOLE}(\.{_fractions(self.step)}0{{0,{MAX_PLACES}}})?/")
        if self.low is None and self.high is None:
            plain: str | None = rf"/-?{_WHOLE}(\.[0-9]+)?([eE][+-]?[0-9][0-9]?)?/"
        else:
            # A bound such as 1e-30 needs more places. The float next to 0 does not count.
            small = [abs(x) for x in (self.low, self.high) if x and abs(x) > 1e-307]
            places = MAX_PLACES - min(0, math.floor(math.log10(min(small, default=1))))
            shape = rf"/{_WHOLE}(\.[0-9]{{1,{places}}})?/"
            plain = self.multiples(Fraction(1, 10**places))._within(shape)
        ways = [plain, self._scientific(""), self._negated()._scientific("-")]
        return " | ".join(filter(None, ways)) or None

    @property
    def has_pattern(self) -> bool:
        """Whether a number's fraction alone tells if it is a multiple, as with 0.25 but not 3."""
        if not self.step:
            return True
        few = int(str(self.step.denominator).rstrip("0")) <= MAX_FRACTIONS
        return few and self.step.numerator == 1

    def _negated(self) -> "Numbers":
        return replace(self, low=self.high and -self.high, high=self.low and -self.low)

    def _within(self, shape: str) -> str | None:
        """The texts of this shape, with or without a minus, that are within the bounds."""
        ways = []
        for sign, side in (("", self), ('"-" ', self._negated())):
            if self and (side.high is None or side.high > 0 or (side.high == 0 and not sign)):
                parts = [shape]
                if side.low is not None and side.low > 0:
                    parts.append(f"/{_above(side.low)}|{_equal(side.low)}/")
                if side.high is not None:
                    parts.append(f"~/{_above(side.high)}/")
                ways.append(f"{sign}({' & '.join(parts)})")
        return " | ".join(ways) or None

    def _scientific(self, sign: str) -> str | None:
        """Such as 6.02e23, for each power of ten at which any digits are within the bounds."""
        low, high = self.low or 0, math.inf if self.high is None else self.high
        powers = [k for k in range(-307, 308) if low <= _POWERS[k] and _POWERS[k + 1] <= high]
        ways = "|".join(f"-0?{-k}" if k < 0 else rf"\+?0?{k}" for k in powers)
        return rf"/{sign}[1-9](\.[0-9]{{1,{MAX_PLACES}}})?[eE]({ways})/" if ways else None


def _bounds(
    schemas: list[dict[str, Any]], key: str, exclusive: str, inwards: float
) -> list[Fraction]:
    """Inclusive ones. An exclusive one moves to the next float, since a parser rounds to floats."""
    bounds = [schema[key] for schema in schemas if key in schema]
    for schema in schemas:
        bound = schema.get(exclusive, False)
        if bound is not False:  # in draft 4 it is true or false, and refers to the other keyword
            bounds.append(math.nextafter(schema[key] if bound is True else bound, inwards))
    return [exact(bound) for bound in bounds]


def _digits(number: Fraction) -> tuple[str, str]:
    """Before and after the point, with no zeros at the end."""
    whole, rest = divmod(number, 1)
    places = rest.denominator.bit_length()  # enough, as the denominator is made of 2s and 5s
    return str(whole), str(rest * 10**places).zfill(places).rstrip("0")


def _equal(number: Fraction) -> str:
    whole, fraction = _digits(number)
    return rf"{whole}\.{fraction}0*" if fraction else rf"{whole}(\.0+)?"


def _above(number: Fraction) -> str:
    """A longer whole part, or a higher digit at the first place where the two differ."""
    whole, fraction = _digits(number)
    wholes = [f"[0-9]{{{len(whole) + 1},}}"]
    for place, digit in enumerate(whole):
        if digit != "9":
            wholes.append(f"{whole[:place]}[{int(digit) + 1}-9][0-9]{{{len(whole) - place - 1}}}")
    fractions = [f"{fraction[:i]}[{int(d) + 1}-9]" for i, d in enumerate(fraction) if d != "9"]
    fractions.append(f"{fraction}0*[1-9]")
    return rf"({'|'.join(wholes)})(\.[0-9]+)?|{whole}\.({'|'.join(fractions)})[0-9]*"


def _fractions(step: Fraction) -> str:
    """The digits after the point in a multiple of 1/n. For 0.025: any digit, then 25, 5 or 75."""
    count = int(str(step.denominator).rstrip("0"))
    free = len(str(step.denominator // count)) - 1
    ends = "|".join(_digits(Fraction(k, count))[1] or "0" for k in range(count))
    return f"([0-9]{{1,{free}}}|[0-9]{{{free}}}({ends}))" if free else f"({ends})"
