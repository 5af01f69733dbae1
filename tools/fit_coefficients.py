"""Fit the polynomials and ratios of tensorkit/functional and write them to coefficients.py there.

    python tools/fit_coefficients.py

Each fit minimises the largest relative error of the finished function, by Remez exchange on a
grid. A polynomial's coefficients are rounded one at a time, lowest first, and the higher ones
absorb each rounding by least squares.
"""

import struct
import sys
from pathlib import Path

import mpmath as mp

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from tensorkit.functional.gaussian import ERF_LIMIT, GELU_LIMIT  # noqa: E402

mp.mp.dps = 90
PRECISION = {"float32": 24, "float64": 53}
GRID = 600


def rounded(value, dtype):
    value = float(value)
    return struct.unpack("f", struct.pack("f", value))[0] if dtype == "float32" else value


def alternating_peaks(errors, count):
    """The indices of `count` large errors of alternating sign."""
    peaks = []
    for index, error in enumerate(errors):
        if not peaks or (error > 0) != (errors[peaks[-1]] > 0):
            peaks.append(index)
        elif abs(error) > abs(errors[peaks[-1]]):
            peaks[-1] = index
    while len(peaks) > count:
        peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
    return peaks


def errors_of(above, below, points, values, weights):
    return [
        (mp.polyval(above[::-1], x) / mp.polyval(below[::-1], x) - value) * weight
        for x, value, weight in zip(points, values, weights, strict=True)
    ]


def remez(points, values, weights, terms, terms_below=1):
    """The numerator and the denominator, which starts with 1, of the least weighted error."""
    count, below = terms + terms_below, [1]
    reference = [(2 * i + 1) * len(points) // (2 * count) for i in range(count)]
    for _ in range(50):
        rows = [
            [points[i] ** power for power in range(terms)]
            + [-values[i] * points[i] ** power for power in range(1, terms_below)]
            + [(-1) ** row * mp.polyval(below[::-1], points[i]) / weights[i]]
            for row, i in enumerate(reference)
        ]
        *solution, level = mp.lu_solve(mp.matrix(rows), mp.matrix([values[i] for i in reference]))
        above, below = solution[:terms], [1, *solution[terms:]]
        errors = errors_of(above, below, points, values, weights)
        if max(map(abs, errors)) < 1.01 * abs(level):
            return above, below
        reference = alternating_peaks(errors, count)
    raise RuntimeError("the Remez exchange did not converge")


def on_grid(sample, low, high):
    """`sample(t)` gives the wanted value at t, and the weight of an error there."""
    middle, half = (mp.mpf(high) + low) / 2, (mp.mpf(high) - low) / 2
    points = [middle - half * mp.cos(mp.pi * (i + 0.5) / GRID) for i in range(GRID)]
    return points, *zip(*map(sample, points), strict=True)


def fit_ratio(grid, terms, dtype):
    return [[rounded(each, dtype) for each in part] for part in remez(*grid, terms, terms)]


def fit_polynomial(grid, terms, dtype):
    (points, _, weights), (result, _) = grid, remez(*grid, terms)
    moments = [
        mp.fsum(weight**2 * x**power for x, weight in zip(points, weights, strict=True))
        for power in range(2 * terms)
    ]
    for power in range(terms):
        lost = result[power] - rounded(result[power], dtype)
        result[power] = rounded(result[power], dtype)
        if higher := range(power + 1, terms):
            gram = mp.matrix([[moments[i + j] for j in higher] for i in higher])
            shares = mp.lu_solve(gram, mp.matrix([moments[i + power] for i in higher]))
            for i, share in zip(higher, shares, strict=True):
                result[i] += lost * share
    return result


def report(name, dtype, grid, above, below=(1,)):
    error = max(map(abs, errors_of(above, below, *grid)))
    print(f"{name:10} {dtype}: {float(error * 2 ** PRECISION[dtype]):.3g} half-ULP")


def exp(r):
    return (mp.expm1(r) - r) / r**2, r**2 / mp.exp(r)


def expm1(r):
    return (mp.expm1(r) - r) / r**2, abs(r**2 / mp.expm1(r))


def coth(square):
    h = mp.sqrt(square)
    return (h * mp.coth(h) - 1) / square, square


def log(f):
    return (mp.log1p(f) - f) / f**2, abs(f**2 / mp.log1p(f))


def atanh(square):
    s = mp.sqrt(square)
    return (2 * mp.atanh(s) - 2 * s) / s**3, square / 2


def atanh_tail(square):
    return (atanh(square)[0] - mp.mpf(2) / 3) / square, square**2 / 2


def sin(square):
    r = mp.sqrt(square)
    return (mp.sin(r) - r) / r**3, r**3 / mp.sin(r)


def cot(square):
    r = mp.sqrt(square)
    return (r * mp.cot(r) - 1) / square, square / (r * mp.cot(r))


def erf(square, dtype):
    x = mp.sqrt(square)
    remainder = 1 - mp.erf(x) ** 2
    u = mp.erf(x) / mp.sqrt(remainder)
    # The floor keeps u within a few percent even where erf hardly depends on it.
    return u / x - 1, x / u * max(remainder, 2.0 ** (1 - PRECISION[dtype]))


def gelu(a):
    d = mp.exp(-a * a / 2) / mp.ncdf(-a)
    return (d - 2) / a - 2.5, a / d


def polynomials(dtype):
    """Name, meaning, sampler, interval, and the terms in float32 and float64 (0 if unused)."""
    r = 0.5005 * mp.ln2
    root = mp.sqrt(2)
    s = (root - 1) / (root + 1) * 1.001
    # In float32 the count of turns can be off by a hundredth at the largest arguments.
    turn = mp.pi * (1.02 if dtype == "float32" else 1.0001)
    return [
        ("EXP", "e^r = 1 + r + r^2 P(r)", exp, -r, r, 5, 10),
        ("EXPM1", "e^r - 1 = r + r^2 P(r)", expm1, -r, r, 5, 11),
        ("COTH", "h coth h = 1 + h^2 P(h^2)", coth, 0, (r / 2) ** 2, 2, 5),
        ("LOG", "log(1 + f) = f + f^2 P(f)", log, 1 / root - 1, root - 1, 8, 0),
        ("ATANH", "2 atanh s = 2s + s^3 P(s^2)", atanh, 0, s**2, 0, 7),
        ("ATANH_WIDE", "The same, up to s = 1/3", atanh, 0, 0.334**2, 4, 9),
        ("ATANH_TAIL", "2 atanh s = 2s + 2/3 s^3 + s^5 P(s^2)", atanh_tail, 0, s**2, 3, 7),
        ("SIN", "sin r = r + r^3 P(r^2)", sin, 0, (turn / 2) ** 2, 4, 8),
        ("COT", "r cot r = 1 + r^2 P(r^2)", cot, 0, (turn / 4) ** 2, 4, 9),
        (
            "ERF",
            "erf x = u / sqrt(1 + u^2), u = x + x P(x^2)",
            lambda square: erf(square, dtype),
            *(0, ERF_LIMIT[dtype] ** 2, 10, 28),
        ),
    ]


def split(value, parts, dtype, spare_bits=0):
    """Floats that sum to `value`. The first leaves `spare_bits` free, for exact products."""
    with mp.workprec(PRECISION[dtype] - spare_bits):
        result = [float(+value)]
    while len(result) < parts:
        result.append(rounded(value - mp.fsum(result), dtype))
    return result


def main():
    tables = {}
    for column, dtype in enumerate(PRECISION):
        for name, meaning, sample, low, high, *terms in polynomials(dtype):
            rows = tables.setdefault((name, meaning), [])
            if terms[column]:
                grid = on_grid(sample, low, high)
                rows.append((dtype, values := fit_polynomial(grid, terms[column], dtype)))
                report(name, dtype, grid, values)
    for dtype, terms in (("float32", 5), ("float64", 11)):
        grid = on_grid(gelu, 0, GELU_LIMIT[dtype])
        above, below = fit_ratio(grid, terms, dtype)
        tables.setdefault(("GELU_ABOVE", "The numerator of k(a)"), []).append((dtype, above))
        tables.setdefault(("GELU_BELOW", "The denominator of k(a)"), []).append((dtype, below))
        report("GELU", dtype, grid, above, below)
    tables["LN2", "ln 2, with a first part whose multiples are exact"] = [
        (dtype, split(+mp.ln2, 2, dtype, spare))
        for dtype, spare in (("float32", 9), ("float64", 12))
    ]
    tables["PI", "pi, as a sum"] = [(dtype, split(+mp.pi, 3, dtype)) for dtype in PRECISION]
    tables["TWO_THIRDS", "2/3, as a sum"] = [
        (dtype, split(mp.mpf(2) / 3, 2, dtype)) for dtype in PRECISION
    ]

    lines = [
        '"""Written by tools/fit_coefficients.py. Polynomials start at the lowest power."""',
        "",
    ]
    for (name, meaning), rows in tables.items():
        lines += [f"# {meaning}", f"{name} = {{"]
        for dtype, values in rows:
            lines += [f'    "{dtype}": (', *(f"        {value!r}," for value in values), "    ),"]
        lines += ["}", ""]
    text = "\n".join(lines).replace("e+", "e")
    (ROOT / "tensorkit/functional/coefficients.py").write_text(text)


if __name__ == "__main__":
    main()
