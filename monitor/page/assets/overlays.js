// The parts of a chart that are HTML elements: legend, markers, tooltip. Names go in as text, never as markup.
"use strict";

const MAX_TOOLTIP_ROWS = 10;
const CHECKPOINT_STATUS = { saved: "on probation", retired: "discarded", failed: "not written" };

const byId = (id) => document.getElementById(id);

function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const createSwatch = (color) => createElement("i", { className: "swatch", style: `background: ${color}` });

function drawLegend(legend, curves, hidden, onChange) {
  const entries = curves.map(({ name, color }) => [name, color, !hidden.has(name)]);
  // Left alone when nothing changed, so that an update takes neither a click nor the focus away.
  if (legend.dataset.entries === JSON.stringify(entries)) return;
  legend.dataset.entries = JSON.stringify(entries);
  const buttons = entries.map(([name, color, isShown]) => {
    const onclick = () => {
      hidden[isShown ? "add" : "delete"](name);
      onChange();
    };
    return createElement("button", { ariaPressed: isShown, onclick }, createSwatch(color), name);
  });
  legend.replaceChildren(...buttons);
}

function showIncident(number) {
  document.querySelector(".incident.selected")?.classList.remove("selected");
  byId(`incident-${number}`)?.classList.add("selected");
  byId(`incident-${number}`)?.scrollIntoView({ block: "nearest" });
}

function drawMarkers(layer, width, { charts, xRange: [from, to] }) {
  const inView = (items) => items.filter(({ step }) => step >= from && step <= to);
  const place = (step) => `left: ${(100 * (step - from)) / (to - from)}%`;
  const checkpoints = inView(charts.checkpoints).map(({ step, status }) => {
    const title = `checkpoint ${WHOLE.format(step)}: ${CHECKPOINT_STATUS[status] ?? status}`;
    return createElement("i", { className: `mark ${status}`, style: place(step), title });
  });
  const incidents = inView(charts.incidents).map(({ number, step, cause, action }) => {
    const title = `step ${WHOLE.format(step)}: ${cause}, ${action}`;
    const onclick = () => showIncident(number);
    return createElement("button", { className: `number ${action}`, style: place(step), title, onclick }, number);
  });
  layer.classList.toggle("crowded", checkpoints.length * 14 > width);
  layer.replaceChildren(...checkpoints, ...incidents);
}

function nearestIndex(positions, target) {
  const distance = (index) => Math.abs(positions[index] - target);
  return positions.reduce((best, _, index) => (distance(index) < distance(best) ? index : best), 0);
}

// The highest value within `radius` of the pointer wins, since a spike is too thin to be hit exactly.
function indexUnderPointer(line, step, radius) {
  const steps = midpoints(line);
  const closest = nearestIndex(steps, step);
  const threshold = 1.5 * Math.abs(line.high[closest]);
  const isSpike = (index) => Math.abs(steps[index] - step) <= radius && line.high[index] > threshold;
  return [...steps.keys()].filter(isSpike).sort((one, other) => line.high[other] - line.high[one])[0] ?? closest;
}

function describeSteps({ curves, theme }, step, radius) {
  const groups = new Map();
  const isNear = (line) => line.first[0] - radius <= step && step <= line.last.at(-1) + radius;
  for (const curve of curves) {
    for (const line of [curve.kept, ...curve.discarded.filter(isNear).slice(-2)].filter((line) => line.mean.length)) {
      const index = indexUnderPointer(line, step, radius);
      const [first, last] = [line.first[index], line.last[index]].map(WHOLE.format);
      const isKept = line === curve.kept;
      const heading = `${first === last ? `step ${last}` : `steps ${first} to ${last}`}${isKept ? "" : ", discarded"}`;
      const where = line.highest_rank ? ` on rank ${line.highest_rank[index]}` : "";
      const [low, value, high] = [line.low, line.mean, line.high].map((values) => formatNumber(values[index]));
      const spread = low === high ? "" : `${low} to ${high}${where}`;
      const row = { color: isKept ? curve.color : theme.bad, name: curve.name, value, spread };
      groups.set(heading, [...(groups.get(heading) ?? []), { ...row, high: line.high[index] }]);
    }
  }
  const maxRows = Math.max(2, Math.floor(MAX_TOOLTIP_ROWS / groups.size));
  const highest = (rows) => rows.sort((one, other) => other.high - one.high).slice(0, maxRows);
  return [...groups].map(([heading, rows]) => [heading, rows.length > maxRows ? highest(rows) : rows]);
}

function describeRoc({ curves }, rate) {
  const percent = (share) => `${(100 * share).toFixed(1)}%`;
  const rows = curves.map(({ name, color, x, y }) => {
    const index = nearestIndex(x, rate);
    return { name, color, value: percent(y[index]), spread: `at ${percent(x[index])} false` };
  });
  return [["true positive rate", rows]];
}

function describeCalibration({ curves }, prediction) {
  const rows = curves.map(({ name, color, x, y }) => {
    const index = nearestIndex(x, prediction);
    return { name, color, value: PERCENT.format(y[index]), spread: `where ${PERCENT.format(x[index])} is predicted` };
  });
  return [["label rate", rows]];
}

const hideTooltip = () => (byId("tooltip").hidden = true);

function showTooltip(groups, { clientX, clientY }) {
  const tooltip = byId("tooltip");
  const cells = ({ color, name, value, spread }) => [
    createElement("span", {}, createSwatch(color), name),
    createElement("b", {}, value),
    createElement("small", {}, spread),
  ];
  const section = ([heading, rows]) => [createElement("p", {}, heading), ...rows.flatMap(cells)];
  tooltip.replaceChildren(...groups.flatMap(section));
  tooltip.hidden = !groups.length;
  const fitsRight = clientX + 16 + tooltip.offsetWidth < document.documentElement.clientWidth;
  const left = Math.max(0, fitsRight ? clientX + 16 : clientX - 16 - tooltip.offsetWidth);
  tooltip.style.translate = `${left}px ${Math.min(clientY + 12, innerHeight - tooltip.offsetHeight - 4)}px`;
}
