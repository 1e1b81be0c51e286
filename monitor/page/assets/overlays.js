// The parts of a chart that are HTML elements: legend, markers, tooltip. Names go in as text, never as markup.
"use strict";

const MAX_TOOLTIP_ROWS = 10;
const TOUCH_TOOLTIP_MILLISECONDS = 4000;
const ACTIONS_BY_SEVERITY = ["stop", "restart", "rollback", "quarantine", "retry", "notice"];
const CHECKPOINT_STATUS = { saved: "on probation", retired: "discarded", failed: "not written" };

const createSwatch = (color) => createElement("i", { className: "swatch", style: `background: ${color}` });

function drawLegend(legend, curves, hidden, onChange) {
  const buttons = curves.map(({ name, color }) => (
    createElement("button", { id: `${legend.id} ${name}`, name, ariaPressed: !hidden.has(name) }, createSwatch(color), name)
  ));
  updateChildren(legend, buttons);
  legend.onclick = ({ target }) => {
    const name = target.closest("button")?.name;
    if (name === undefined) return;
    if (!hidden.delete(name)) hidden.add(name);
    onChange();
  };
}

function showEarlierIncidents() {
  const first = [...document.querySelectorAll("#incidents .earlier")].find((item) => !item.offsetParent);
  byId("incidents").classList.add("unfolded");
  first?.focus({ preventScroll: true });
}

// Marks the incidents in the list, and goes to the newest of them.
function showIncidents(numbers) {
  for (const marked of document.querySelectorAll(".incident[aria-current]")) marked.ariaCurrent = null;
  const articles = numbers.toSorted((one, other) => other - one).map((number) => byId(`incident-${number}`)).filter(Boolean);
  for (const article of articles) article.ariaCurrent = "true";
  if (articles.some((article) => article.matches(".earlier"))) byId("incidents").classList.add("unfolded");
  articles[0]?.focus({ preventScroll: true });
  articles[0]?.scrollIntoView({ block: "nearest" });
}

const markerLabel = (incidents) => (incidents.length > 1 ? `×${incidents.length}` : `${incidents[0].number}`);
// A finger needs a wider target than the dot itself.
const markerPixels = (incidents) => (
  Math.max(matchMedia("(pointer: coarse)").matches ? 34 : 22, 12 + 8 * markerLabel(incidents).length)
);

// Returns groups of incidents with their positions, such that no group's dot would cover another.
function groupIncidents(incidents, pixelOf) {
  const groups = [];
  for (const incident of incidents.toSorted((one, other) => one.step - other.step)) {
    let group = { members: [incident], pixel: pixelOf(incident.step) };
    const covers = (before) => group.pixel - before.pixel < (markerPixels(before.members) + markerPixels(group.members)) / 2;
    while (groups.length && covers(groups.at(-1))) {
      const members = [...groups.pop().members, ...group.members];
      group = { members, pixel: pixelOf((members[0].step + members.at(-1).step) / 2) };
    }
    groups.push(group);
  }
  return groups;
}

function createIncidentMarker({ members, pixel }) {
  const describe = ({ number, step, cause, action }) => `incident ${number}, step ${WHOLE.format(step)}: ${cause}, ${action}`;
  const title = [...members.slice(0, MAX_TOOLTIP_ROWS).map(describe), ...(members.length > MAX_TOOLTIP_ROWS ? ["…"] : [])].join("\n");
  const mostSevere = ACTIONS_BY_SEVERITY.find((action) => members.some((incident) => incident.action === action));
  const numbers = members.map(({ number }) => number);
  const properties = { id: `marker-${numbers[0]}`, value: numbers.join(" "), title, ariaLabel: title };
  return createElement("button", { ...properties, className: `number ${mostSevere}`, style: `left: ${pixel}px` }, markerLabel(members));
}

function drawMarkers(layer, width, { charts, xRange: [from, to] }) {
  const inView = (items) => items.filter(({ step }) => step >= from && step <= to);
  const pixelOf = (step) => (width * (step - from)) / (to - from);
  const checkpoints = inView(charts.checkpoints).map(({ step, status }) => {
    const title = `checkpoint ${WHOLE.format(step)}: ${CHECKPOINT_STATUS[status] ?? status}`;
    return createElement("i", { className: `mark ${status}`, style: `left: ${pixelOf(step)}px`, title });
  });
  const focused = layer.contains(document.activeElement) ? document.activeElement.value.split(" ")[0] : null;
  layer.classList.toggle("crowded", checkpoints.length * 14 > width);
  updateChildren(layer, [...checkpoints, ...groupIncidents(inView(charts.incidents), pixelOf).map(createIncidentMarker)]);
  // As the axis grows, the dot that has the focus may join its neighbour.
  [...layer.querySelectorAll("button")].find(({ value }) => value.split(" ").includes(focused))?.focus({ preventScroll: true });
  layer.onclick = ({ target }) => {
    if (target.matches("button")) showIncidents(target.value.split(" ").map(Number));
  };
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

let tooltipTimer = null;
let isTooltipByTouch = false;

function hideTooltip() {
  clearTimeout(tooltipTimer);
  for (const part of document.querySelectorAll("#tooltip, .cursor")) part.hidden = true;
}

// A finger never leaves a chart as a mouse does, so its tooltip goes after a while, or at whatever happens next.
for (const type of ["pointerdown", "keydown"]) addEventListener(type, hideTooltip, true);
addEventListener("scroll", () => isTooltipByTouch && hideTooltip(), { capture: true, passive: true });

function showTooltip(groups, { clientX, clientY, pointerType }) {
  clearTimeout(tooltipTimer);
  isTooltipByTouch = pointerType !== "mouse";
  if (isTooltipByTouch) tooltipTimer = setTimeout(hideTooltip, TOUCH_TOOLTIP_MILLISECONDS);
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
