// Turns curves into the rows of a chart's three Bokeh glyphs: `areas`, `lines` and `points`.
"use strict";

const MAX_POINTS_MARKED = 12;
const DOTTED = [2, 2];

const isMild = (incident) => ["retry", "quarantine"].includes(incident.action);
// Bokeh leaves a gap at a NaN.
const withGaps = (values) => Float64Array.from(values, (value) => value ?? NaN);
const makeLine = (xs, ys, color, width, alpha = 1, dash = []) => ({ xs, ys: withGaps(ys), color, width, alpha, dash });
const makePoints = (xs, ys, color) => xs.map((x, index) => ({ x, y: ys[index] ?? NaN, color }));

// Returns one polygon for each unbroken part of the band. Its outline shows a spike that is thinner than a pixel.
function makeBand(line, color, [fill, outline], { isLog, yRange }) {
  if (line.low.every((low, index) => low === line.high[index])) return [];
  const isDrawable = (value) => value !== null && (value > 0 || !isLog);
  const parts = [[]];
  midpoints(line).forEach((step, index) => {
    const [low, high] = [line.low[index], line.high[index]];
    if (isDrawable(high)) parts.at(-1).push({ step, high, low: isDrawable(low) ? low : yRange[0] });
    else if (parts.at(-1).length) parts.push([]);
  });
  return parts.filter((part) => part.length).map((part) => {
    const [steps, highs, lows] = ["step", "high", "low"].map((key) => part.map((point) => point[key]));
    return { xs: steps.concat(steps.toReversed()), ys: highs.concat(lows.reverse()), color, fill, outline };
  });
}

function makeStepShapes(spec) {
  const { charts, curves, theme, yRange } = spec;
  const [bottom, top] = yRange;
  const areas = charts.discarded_spans.map(([from, to]) => (
    { xs: [from, to, to, from], ys: [bottom, bottom, top, top], color: theme.bad, fill: 0.09, outline: 0 }
  ));
  const lines = charts.incidents.map((incident) => (
    makeLine([incident.step, incident.step], yRange, isMild(incident) ? theme.warn : theme.bad, 1, 0.45)
  ));
  const points = [];
  const hasAggregate = curves.some((curve) => curve.is_aggregate);
  const rankOpacity = hasAggregate ? [0.04, 0.85] : [0.45 / (2 + curves.length), curves.length > 4 ? 0.25 : 0.4];
  for (const curve of curves) {
    const opacity = curve.is_aggregate ? [0.3, 0.5] : rankOpacity;
    areas.push(...makeBand(curve.kept, curve.color, opacity, spec));
    for (const line of curve.discarded) {
      areas.push(...makeBand(line, theme.bad, opacity, spec));
      lines.push(makeLine(midpoints(line), line.mean, theme.bad, 1.3, 1, DOTTED));
      if (line.mean.length === 1) points.push(...makePoints(midpoints(line), line.mean, theme.bad));
    }
  }
  for (const { name, color, kept, is_aggregate } of curves) {
    const width = is_aggregate ? 2 : hasAggregate || curves.length > 4 ? 1 : 1.6;
    // The median of all ranks must show through the single ranks that are drawn over it.
    const alpha = hasAggregate && !is_aggregate ? 0.6 : 1;
    lines.push({ name, ...makeLine(midpoints(kept), kept.mean, color, width, alpha) });
    if (kept.mean.length <= MAX_POINTS_MARKED) points.push(...makePoints(midpoints(kept), kept.mean, color));
  }
  return { areas, lines, points };
}

function makeCalibrationShapes({ curves, theme }) {
  const diagonal = makeLine([0, 1], [0, 1], theme.faint, 1, 1, [3, 3]);
  return {
    areas: [],
    lines: [diagonal, ...curves.map(({ name, x, y, color }) => ({ name, ...makeLine(x, y, color, 2) }))],
    points: curves.flatMap(({ x, y, color }) => (x.length <= MAX_POINTS_MARKED ? makePoints(x, y, color) : [])),
  };
}

// An ROC curve is drawn alike, with the area under it filled.
function makeRocShapes(spec) {
  const makeArea = ({ x, y, color }) => ({ xs: [...x, 1], ys: withGaps([...y, 0]), color, fill: 0.08, outline: 0 });
  return { ...makeCalibrationShapes(spec), areas: spec.curves.map(makeArea) };
}
