// Makes a scene for each chart from a view, and from what the reader chose: steps, scales, hidden curves.
"use strict";

const STEP_CHARTS = ["loss", "auc", "gradient_norm", "learning_rate", "throughput"];
const STARTING_AT_ZERO = ["learning_rate", "throughput"];

const chosen = { steps: null, isLog: {}, hidden: new Set() };
const chartsById = Object.fromEntries(
  [...STEP_CHARTS, "roc"].map((id) => [id, new Chart(byId(id), { hasMarkers: id === "loss", onZoom: zoomTo })]),
);
let drawnCharts = null;

function readTheme() {
  const style = getComputedStyle(document.body);
  const read = (name) => style.getPropertyValue(`--${name}`).trim();
  return {
    ...Object.fromEntries(["grid", "muted", "faint", "warn", "bad"].map((name) => [name, read(name)])),
    curves: read("curves").split(/\s+/),
    font: style.fontFamily,
  };
}

const colorAt = (theme, at) => theme.curves[at % theme.curves.length];

// Draws the legend, and gives the curves that are switched on; or null if the chart has none at all.
function shownOf(id, curves) {
  byId(`${id}-card`).classList.toggle("empty", !curves.length);
  drawLegend(byId(`${id}-legend`), curves, chosen.hidden, () => drawCharts());
  return curves.length ? curves.filter(({ name }) => !chosen.hidden.has(name)) : null;
}

function drawStepChart(id, charts, theme) {
  const all = charts.curves[id].map((curve, at) => ({
    ...curve, color: colorAt(theme, at), x: middles(curve.kept), y: curve.kept.mean,
  }));
  const curves = shownOf(id, all.filter((curve) => curve.x.length || curve.discarded.length));
  if (!curves) return;
  const xRange = chosen.steps ?? allSteps(charts);
  const values = valuesInView(curves, xRange);
  const scaleButton = document.querySelector(`[data-scale="${id}"]`);
  const isLog = Boolean(scaleButton) && (chosen.isLog[id] ?? needsLogScale(values));
  scaleButton?.setAttribute("aria-pressed", isLog);
  const yRange = valueRange(values, isLog, STARTING_AT_ZERO.includes(id));
  chartsById[id].show({ charts, theme, curves, xRange, yRange, isLog, scaled: isLog ? logarithm : (value) => value });
}

function drawRoc(charts, theme) {
  const sets = charts.curves.auc.map(({ name }) => name);
  const all = charts.roc.map(({ name, x, y }) => ({
    name,
    color: colorAt(theme, Math.max(sets.lastIndexOf(name), 0)),
    // uPlot takes one value for each x, and the curve may rise straight up.
    x: x.map((rate, at) => rate + at * 1e-9),
    y,
  }));
  const curves = shownOf("roc", all);
  const range = [-0.005, 1.005];
  if (curves) chartsById.roc.show({ theme, curves, xRange: range, yRange: range, isRoc: true, scaled: (rate) => rate });
}

function zoomTo(steps) {
  chosen.steps = steps;
  byId("zoom-out").hidden = !steps;
  byId("zoom-hint").hidden = Boolean(steps);
  drawCharts();
}

function drawCharts(charts = drawnCharts) {
  if (!charts) return;
  drawnCharts = charts;
  const theme = readTheme();
  byId("auc-card").querySelector("h2").textContent = charts.score_title;
  byId("auc").ariaLabel = `${charts.score_title}: over the rows of all ranks`;
  for (const id of STEP_CHARTS) drawStepChart(id, charts, theme);
  drawRoc(charts, theme);
}

byId("zoom-out").onclick = () => zoomTo(null);
for (const button of document.querySelectorAll("[data-scale]")) {
  button.onclick = () => {
    chosen.isLog[button.dataset.scale] = button.ariaPressed !== "true";
    drawCharts();
  };
}
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => drawCharts());
