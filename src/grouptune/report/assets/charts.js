"use strict";
// Draws each figure.chart from the JSON inside it (report/plots.py), and writes the values at the cursor into its legend.

// What the reader has chosen. All charts share it, and it outlasts them when follow.js replaces the page's content.
const view = { zoom: null, cursor: null, hiddenLines: new Set() };
let charts = [];

const NEAR = 8; // pixels, within which a row counts as being at the cursor
const FONT = "11px system-ui, sans-serif";
const WHOLE_STEPS = Array.from({ length: 16 }, (_, power) => [1, 2, 5].map((digit) => digit * 10 ** power)).flat();

const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const whole = (step) => step.toLocaleString("en");
const shownLines = (chart) => chart.lines.filter((line) => !view.hiddenLines.has(line.entry.id));

const joinedRange = (lines) => [Math.min(...lines.map((line) => line.runRange[0])), Math.max(...lines.map((line) => line.runRange[1]))];

// The zoomed steps, as far as the chart's own runs reach into them.
function visibleRange({ range }) {
  if (!view.zoom) return range;
  const [min, max] = [Math.max(view.zoom[0], range[0]), Math.min(view.zoom[1], range[1])];
  return max - min >= 1 ? [min, max] : view.zoom;
}

function format(value) {
  if (!Number.isFinite(value)) return String(value).replace("Infinity", "∞");
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e7)) return Number(value.toPrecision(4)).toExponential();
  return size < 1e4 ? String(Number(value.toPrecision(4))) : whole(Math.round(value));
}

// Labels an axis with as many digits as its ticks need, so that each label is exact and no two are alike.
function formatTicks(ticks) {
  const gap = Math.min(...ticks.slice(1).map((tick, index) => tick - ticks[index]));
  const isExact = (digits) => ticks.every((tick) => Math.abs(tick.toPrecision(digits) - tick) <= gap / 100);
  let digits = 4;
  while (digits < 16 && !isExact(digits)) digits++;
  return ticks.map((tick) => {
    const size = Math.abs(tick);
    if (size && (size < 1e-3 || size >= 1e12)) return Number(tick.toPrecision(digits)).toExponential();
    const notation = size >= 1e4 && digits == 4 ? "compact" : "standard";
    return (tick || 0).toLocaleString("en", { notation, maximumSignificantDigits: digits, useGrouping: size >= 1e4 });
  });
}

// Null for a value that has no place on the scale. The bounds keep uPlot's arithmetic finite.
function drawable(value, logarithmic) {
  if (!Number.isFinite(value) || (logarithmic && value <= 0)) return null;
  return clamp(value, logarithmic ? 1e-100 : -1e100, 1e100);
}

// The index of the first of the sorted steps that is at least `step`.
function firstFrom(steps, step) {
  let [low, high] = [0, steps.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (steps[middle] < step) low = middle + 1;
    else high = middle;
  }
  return low;
}

// The row of a line that was logged at or near `step`, or null. A training row stands for the steps around it.
function rowNear(chart, line, step) {
  const [min, max] = visibleRange(chart);
  const reach = Math.max((NEAR * (max - min)) / chart.width, line.heldOut ? 0 : line.interval / 2);
  const after = Math.min(firstFrom(line.steps, step), line.steps.length - 1);
  const row = after && step - line.steps[after - 1] < line.steps[after] - step ? after - 1 : after;
  return Math.abs(line.steps[row] - step) <= reach ? row : null;
}

function lastRowInView(chart, line) {
  const [min, max] = visibleRange(chart);
  const row = firstFrom(line.steps, Math.floor(max) + 1) - 1;
  return line.steps[row] >= min ? row : null;
}

function showValues(chart) {
  const { plot, lines, figure, cursor } = chart;
  const [min, max] = visibleRange(chart);
  const step = view.cursor >= min && view.cursor <= max ? view.cursor : null;
  const rows = lines.map((line) => {
    if (step == null) return lastRowInView(chart, line);
    return step <= line.runRange[1] ? rowNear(chart, line, step) : null;
  });
  const heading = step ?? Math.max(...lines.map((line, index) => line.steps[rows[index]] ?? -1));
  figure.querySelector(".step").textContent = heading < 0 ? "" : `step ${whole(heading)}`;
  cursor.hidden = step == null;
  if (step != null) cursor.style.left = `${plot.valToPos(step, "x")}px`;
  lines.forEach((line, index) => {
    const [value, error, at] = [line.values, line.errors, line.steps].map((column) => column?.[rows[index]]);
    const spread = Number.isFinite(value + error) ? ` ± ${Number(error.toPrecision(2))}` : "";
    line.entry.querySelector(".value").textContent = at == null ? "-" : format(value) + spread;
    line.entry.querySelector(".at").textContent = at == null || at == heading ? "" : `at ${whole(at)}`;
    const height = line.drawn[rows[index]];
    line.dot.hidden = step == null || height == null || at < min || at > max || view.hiddenLines.has(line.entry.id);
    if (!line.dot.hidden) line.dot.style.translate = `${plot.valToPos(at, "x")}px ${plot.valToPos(height, "y")}px`;
  });
}

// Of the rows in view and their two neighbours, with their error bars.
function valueRange(chart) {
  const [first, last] = visibleRange(chart);
  let [min, max] = [Infinity, -Infinity];
  for (const { steps, drawn, errors } of shownLines(chart)) {
    const end = Math.min(firstFrom(steps, last), steps.length - 1);
    if (steps[0] > last || steps[end] < first) continue;
    for (let row = Math.max(0, firstFrom(steps, Math.floor(first) + 1) - 1); row <= end; row++) {
      const error = errors?.[row] || 0;
      if (drawn[row] != null) [min, max] = [Math.min(min, drawn[row] - error), Math.max(max, drawn[row] + error)];
    }
  }
  if (chart.logarithmic) return min > max ? [0.1, 10] : [min / 2, max * 1.6];
  return min > max || (!min && !max) ? [0, 1] : uPlot.rangeNum(min, max, 0.1, true);
}

function logarithmicTicks(_, axis, min, max) {
  const decades = Math.log10(max / min);
  const ticks = [];
  for (let power = Math.floor(Math.log10(min)); power <= Math.log10(max); power += Math.ceil(decades / 6)) {
    ticks.push(...(decades > 2.5 ? [1] : [1, 2, 5]).map((digit) => digit * 10 ** power));
  }
  return ticks.filter((tick) => tick >= min && tick <= max);
}

// Tints some steps, and returns the left edge and the width of the part that is in view, or null.
function shade(plot, steps, colour, opacity) {
  const { ctx, bbox } = plot;
  const unit = uPlot.pxRatio;
  const [first, last] = steps.map((step) => plot.valToPos(step, "x", true));
  if (last < bbox.left - unit || first > bbox.left + bbox.width + unit) return null;
  const left = Math.max(first, bbox.left);
  const width = Math.max(Math.min(last, bbox.left + bbox.width) - left, 2 * unit);
  ctx.fillStyle = colour;
  ctx.globalAlpha = width > 4 * unit ? opacity : 0.4;
  ctx.fillRect(left, bbox.top, width, bbox.height);
  ctx.globalAlpha = 1;
  return [left, width];
}

function drawFindings({ plot, marks }) {
  const { ctx, bbox } = plot;
  const unit = uPlot.pxRatio;
  let taken = -Infinity;
  for (const mark of marks.toSorted((a, b) => a.steps[0] - b.steps[0])) {
    const [left, width] = shade(plot, mark.steps, themed(mark.severity), 0.07) ?? [];
    if (!width) continue;
    ctx.fillRect(left, bbox.top - 2 * unit, width, 2 * unit);
    const centre = (taken = Math.max(left, taken + 18 * unit));
    ctx.beginPath();
    ctx.arc(centre, bbox.top - 9 * unit, 8 * unit, 0, 2 * Math.PI);
    ctx.fill();
    ctx.fillStyle = themed("card");
    ctx.fillText(mark.number, centre, bbox.top - 8.5 * unit);
  }
}

// Each stretch of NaN or infinite values is red, above a bar in the colour of its line.
function drawNotFinite({ plot }, { steps, values, colour }, place) {
  const { ctx, bbox } = plot;
  const unit = uPlot.pxRatio;
  const red = themed("error");
  for (let row = 0; row < values.length; row++) {
    const first = row;
    while (row < values.length && !Number.isFinite(values[row])) row++;
    const [left, width] = (row > first && shade(plot, [steps[first], steps[row - 1]], red, 0.18)) || [];
    if (!width) continue;
    if (width > 26 * unit) ctx.fillText(format(values[first]), left + width / 2, bbox.top + 9 * unit);
    ctx.fillStyle = colour;
    ctx.fillRect(left, bbox.top + bbox.height - 4 * (place + 1) * unit, width, 3 * unit);
  }
}

// What a line through the rows cannot show: error bars, zeros on a log scale, and rows between two gaps.
function drawRows({ plot }, { steps, values, drawn, errors, colour }, place) {
  const { ctx, bbox, scales } = plot;
  const unit = uPlot.pxRatio;
  const y = (value) => plot.valToPos(value, "y", true);
  ctx.fillStyle = colour;
  for (let row = firstFrom(steps, scales.x.min); steps[row] <= scales.x.max; row++) {
    const [x, value] = [plot.valToPos(steps[row], "x", true), drawn[row]];
    if (value == null) {
      if (values[row] == 0) ctx.fillRect(x - unit / 2, bbox.top + bbox.height - (7 + 8 * place) * unit, unit, 7 * unit);
    } else if (errors?.[row] > 0) {
      const [top, bottom] = [y(value + errors[row]), y(value - errors[row])];
      ctx.fillRect(x - 0.75 * unit, top, 1.5 * unit, bottom - top);
      for (const end of [top, bottom]) ctx.fillRect(x - 3 * unit, end - unit / 2, 6 * unit, unit);
    } else if (drawn[row - 1] == null && drawn[row + 1] == null) {
      ctx.fillRect(x - unit, y(value) - unit, 2 * unit, 2 * unit);
    }
  }
}

function decorate(chart) {
  const { ctx } = chart.plot;
  ctx.save();
  Object.assign(ctx, { font: `bold ${10 * uPlot.pxRatio}px system-ui, sans-serif`, textAlign: "center", textBaseline: "middle" });
  drawFindings(chart);
  let place = 0; // of a line's marks at the foot of the chart
  for (const line of shownLines(chart)) {
    drawNotFinite(chart, line, place);
    drawRows(chart, line, place);
    place += line.drawn.includes(null);
  }
  ctx.restore();
  chart.width = chart.plot.bbox.width / uPlot.pxRatio;
  showValues(chart);
}

function seriesOf(chart, line) {
  const { colour } = line;
  const common = {
    stroke: colour,
    width: 2,
    dash: chart.lines.find((other) => other.colour == colour) == line ? [] : [6, 4],
    points: { show: line.steps.length < (line.heldOut ? 40 : 15), size: 6, fill: colour },
  };
  if (!line.smooth) return [[line.drawn, common]];
  const smooth = line.smooth.map((value) => drawable(Number(value), chart.logarithmic));
  return [[line.drawn, { ...common, width: 1, alpha: chart.lines.length > 3 ? 0.18 : 0.35 }], [smooth, common]];
}

function drawChart(figure) {
  const holder = figure.querySelector(".plot");
  const chart = { ...JSON.parse(figure.querySelector("script").textContent), figure, holder };
  chart.lines.forEach((line, index) => {
    line.entry = figure.querySelector(".legend").children[index];
    line.entry.setAttribute("aria-pressed", !view.hiddenLines.has(line.entry.id));
    line.colour = getComputedStyle(line.entry.querySelector(".swatch")).color;
    line.values = line.values.map(Number);
    line.errors = line.errors?.map(Number);
    line.drawn = line.values.map((value) => drawable(value, chart.logarithmic));
  });
  chart.range = joinedRange(shownLines(chart).length ? shownLines(chart) : chart.lines);
  const series = shownLines(chart).flatMap((line) => seriesOf(chart, line).map((own) => [line.steps, ...own]));
  const axis = { font: FONT, stroke: themed("muted"), grid: { stroke: themed("rule"), width: 1 }, ticks: { show: false } };
  const values = (_, ticks) => formatTicks(ticks);
  const size = (_, labels) => Math.max(52, ...(labels ?? []).map((label) => 12 + 6.5 * label.length));
  const options = {
    width: holder.clientWidth,
    height: holder.clientHeight,
    padding: [chart.marks.length ? 20 : 10, 24, 0, 0],
    series: [{}, ...series.map(([, , own]) => own)],
    scales: {
      x: { time: false, range: () => visibleRange(chart) },
      y: { distr: chart.logarithmic ? 3 : 1, range: () => valueRange(chart) },
    },
    axes: [
      { ...axis, size: 24, space: (_, __, ___, max) => 22 + 6 * whole(Math.round(max)).length, values, incrs: WHOLE_STEPS },
      { ...axis, size, space: 26, values, ...(chart.logarithmic && { splits: logarithmicTicks, filter: (_, all) => all }) },
    ],
    legend: { show: false },
    cursor: { show: false },
    hooks: { draw: [() => decorate(chart)] },
  };
  chart.plot = new uPlot(options, series.length ? uPlot.join(series.map((own) => own.slice(0, 2))) : [chart.range], holder);
  const overlay = (className) => chart.plot.over.appendChild(Object.assign(document.createElement("i"), { className, hidden: true }));
  [chart.selection, chart.cursor] = [overlay("selection"), overlay("cursor")];
  for (const line of chart.lines) (line.dot = overlay("dot")).style.color = line.colour;
  return chart;
}

// Draws the figures that are not drawn yet, or for which `isStale` holds. Those in closed <details> can wait.
function drawCharts(isStale = () => false) {
  const gone = charts.filter((chart) => !chart.figure.isConnected || isStale(chart));
  for (const chart of gone) chart.plot.destroy();
  charts = charts.filter((chart) => !gone.includes(chart));
  for (const figure of document.querySelectorAll("figure.chart:not(details:not([open]) *, :has(.uplot))")) {
    charts.push(drawChart(figure));
  }
}
