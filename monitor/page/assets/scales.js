// Number formats, and the ranges and ticks of axes.
"use strict";

const FOUR_DIGITS = new Intl.NumberFormat("en", { maximumSignificantDigits: 4 });
const COMPACT = new Intl.NumberFormat("en", { maximumSignificantDigits: 4, notation: "compact" });
const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const PERCENT = new Intl.NumberFormat("en", { style: "percent", maximumSignificantDigits: 3 });

function formatNumber(value, format = FOUR_DIGITS) {
  if (value === null) return "none";
  const size = Math.abs(value);
  if (size && (size < 1e-4 || size >= 1e12)) return Number(value.toPrecision(3)).toExponential().replace("+", "");
  return format.format(value).replace("K", "k");
}

// Bokeh's own CustomJSTickFormatter needs eval, which the content security policy forbids.
class CompactTickFormatter extends Bokeh.BasicTickFormatter {
  doFormat(ticks) {
    // Zoomed in on late steps, four digits no longer tell the ticks apart.
    const isExact = ticks.every((tick) => !Number.isInteger(tick) || tick === Number(tick.toPrecision(4)));
    return ticks.map((tick) => formatNumber(tick || 0, isExact ? COMPACT : WHOLE));
  }
}

const midpoints = (line) => line.first.map((first, index) => (first + line.last[index]) / 2);

function fullStepRange(charts) {
  const ends = [...charts.discarded_spans.map(([, to]) => to), ...charts.incidents.map(({ step }) => step)];
  const last = Math.max(charts.step, ...ends, 5);
  return [-0.01 * last, 1.01 * last];
}

// Returns the sorted values between two steps. It includes the neighbour on each side, since lines run on to those.
function valuesInView(curves, [from, to]) {
  const values = [];
  for (const line of curves.flatMap((curve) => [curve.kept, ...curve.discarded])) {
    midpoints(line).forEach((step, index, steps) => {
      const isInView = (steps[index + 1] ?? step) >= from && (steps[index - 1] ?? step) <= to;
      if (isInView) values.push(line.low[index], line.high[index]);
    });
  }
  return Float64Array.from(values.filter((value) => value !== null)).sort();
}

// A linear axis would flatten the ordinary steps under a spike this far above them.
const needsLogScale = (sorted) => sorted[0] >= 0 && sorted.at(-1) > 12 * sorted[sorted.length >> 1];

function valueRange(sorted, isLog, startsAtZero) {
  const values = isLog ? sorted.filter((value) => value > 0).map(Math.log10) : sorted;
  if (!values.length) return isLog ? [1, 10] : [0, 1];
  const [low, high] = [startsAtZero && !isLog ? Math.min(0, values[0]) : values[0], values.at(-1)];
  const margin = 0.06 * (high - low) || (isLog ? 0.5 : 0.1 * Math.abs(high) || 1);
  return isLog ? [10 ** (low - margin), 10 ** (high + margin)] : [low === 0 ? 0 : low - margin, high + margin];
}

// Bokeh's LogTicker spaces ticks linearly over less than two decades, which leaves the lower half without labels.
function logTicks([low, high], maxTicks) {
  const [first, decades] = [Math.floor(Math.log10(low)), Math.log10(high / low)];
  const digits = [[1, 2, 5], [1, 3]].find((digits) => digits.length * decades <= maxTicks) ?? [1];
  const exponents = Bokeh.LinAlg.range(first, Math.ceil(first + decades) + 1, Math.ceil(decades / maxTicks));
  return exponents.flatMap((exponent) => digits.map((digit) => Number(`${digit}e${exponent}`)));
}
