"use strict";
// Text from a log reaches the page only through textContent and the canvas.
const runs = JSON.parse(document.getElementById("data").textContent);
const reset = document.getElementById("reset");
const plots = [];
const HEIGHT = 190;
const FONT = "11px system-ui, sans-serif";

const style = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const lineColour = (index) => style("lines").split(" ").at(index % 8);
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 4 });

function format(value) {
  if (value == null) return "";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e12)) return Number(value.toPrecision(3)).toExponential();
  return size < 1e4 ? String(Number(value.toPrecision(4))) : compact.format(value);
}

const linearRange = (_, min, max) => (min || max ? uPlot.rangeNum(min, max, 0.1, true) : [0, 1]);
const logRange = (_, min, max) => (min ? [min / 1.6, max * 1.6] : [0.1, 10]);
const logTicks = {
  filter: (_, splits) => splits,
  splits(_, axis, min, max) {
    const decades = Math.log10(max / min);
    const splits = [];
    for (let power = Math.floor(Math.log10(min)); power <= Math.log10(max); power += Math.ceil(decades / 6)) {
      splits.push(...(decades > 2.5 ? [1] : [1, 2, 5]).map((digit) => digit * 10 ** power));
    }
    return splits.filter((split) => split >= min && split <= max);
  },
};

function zoom(range) {
  for (const plot of plots) {
    const [min, max] = range ?? [plot.data[0][0], plot.data[0].at(-1)];
    plot.setScale("x", { min, max });
  }
  reset.hidden = !range;
}

// Held-out rows, and other runs, are logged at other steps.
function nearestRow(plot, series, row) {
  const values = plot.data[series];
  for (let distance = 0; distance < values.length; distance++) {
    if (values[row - distance] != null) return row - distance;
    if (values[row + distance] != null) return row + distance;
  }
  return row;
}

function drawMarks(plot, marks) {
  const { ctx, bbox } = plot;
  const unit = uPlot.pxRatio;
  ctx.save();
  ctx.font = `bold ${10 * unit}px system-ui, sans-serif`;
  ctx.textAlign = "center";
  ctx.textBaseline = "middle";
  let taken = -Infinity;
  for (const mark of marks.toSorted((a, b) => a.steps[0] - b.steps[0])) {
    const [first, last] = mark.steps.map((step) => plot.valToPos(step, "x", true));
    if (last < bbox.left - unit || first > bbox.left + bbox.width + unit) continue;
    const left = Math.max(first, bbox.left);
    const width = Math.max(Math.min(last, bbox.left + bbox.width) - left, 2 * unit);
    ctx.fillStyle = style(mark.severity);
    ctx.globalAlpha = width > 4 * unit ? 0.09 : 0.4;
    ctx.fillRect(left, bbox.top, width, bbox.height);
    ctx.globalAlpha = 1;
    ctx.fillRect(left, bbox.top - 2 * unit, width, 2 * unit);
    const centre = (taken = Math.max(left, taken + 18 * unit));
    ctx.beginPath();
    ctx.arc(centre, bbox.top - 9 * unit, 8 * unit, 0, 2 * Math.PI);
    ctx.fill();
    ctx.fillStyle = style("card");
    ctx.fillText(mark.number, centre, bbox.top - 8.5 * unit);
  }
  ctx.restore();
}

function draw(figure, { title, logarithmic }, lines, marks) {
  figure.appendChild(document.createElement("figcaption")).textContent = title;
  const holder = figure.appendChild(document.createElement("div"));
  const series = [{ label: "step", value: (plot, step) => (step ?? plot.data[0].at(-1)).toLocaleString("en") }];
  const tables = [];
  const colours = [null];
  const isLog = logarithmic && lines.every((line) => line.values.every((value) => value > 0));
  for (const line of lines) {
    const colour = () => lineColour(line.colour);
    const add = (values, options) => {
      tables.push([line.steps, values]);
      series.push({ label: line.label, spanGaps: true, dash: line.dash, value: (_, value) => format(value ?? values.at(-1)), ...options });
      colours.push(colour);
    };
    const points = { show: line.steps.length < 40 && (line.heldOut || line.steps.length < 15), size: 6, fill: colour };
    add(line.values, line.smooth ? { stroke: () => `${colour()}55`, width: 1, points } : { stroke: colour, width: 2, points });
    if (line.smooth) add(line.smooth, { stroke: colour, width: 2, class: "smooth", points: { show: false } });
  }
  const axis = { font: FONT, stroke: () => style("muted"), grid: { stroke: () => style("rule"), width: 1 }, ticks: { show: false } };
  const ticks = (_, values) => values.map(format);
  const wholeSteps = Array.from({ length: 15 }, (_, power) => [1, 2, 5].map((digit) => digit * 10 ** power)).flat();
  const options = {
    width: holder.clientWidth,
    height: HEIGHT,
    padding: [20, 14, 0, 0],
    series,
    scales: { x: { time: false }, y: isLog ? { distr: 3, range: logRange } : { range: linearRange } },
    axes: [{ ...axis, size: 24, values: ticks, incrs: wholeSteps }, { ...axis, size: 50, space: 26, values: ticks, ...(isLog && logTicks) }],
    legend: { markers: { width: 0, fill: (_, index) => colours[index]?.() } },
    cursor: { dataIdx: nearestRow, drag: { setScale: false }, bind: { dblclick: () => () => zoom(null) } },
    hooks: {
      draw: [(plot) => drawMarks(plot, marks)],
      setSelect: [
        (plot) => {
          const { left, width } = plot.select;
          if (width > 4) zoom([left, left + width].map((position) => plot.posToVal(position, "x")));
          plot.setSelect({ width: 0, height: 0 }, false);
        },
      ],
      setSeries: [
        (plot, index, { show }) => {
          if (show != null && series[index + 1]?.class === "smooth") plot.setSeries(index + 1, { show });
        },
      ],
    },
  };
  const plot = new uPlot(options, uPlot.join(tables), holder);
  new ResizeObserver(() => requestAnimationFrame(() => plot.setSize({ width: holder.clientWidth, height: HEIGHT }))).observe(holder);
  plots.push(plot);
}

const chartOf = (run, title) => run.charts.find((chart) => chart.title === title);
const marksOf = (run) => run.marks.map((mark, index) => ({ ...mark, number: index + 1 }));
const inOwnColours = (chart) => chart.lines.map((line, colour) => ({ ...line, colour }));

// With several runs a colour stands for a run, and its further lines are dashed.
function overlaid(title) {
  return runs.flatMap((run, colour) =>
    (chartOf(run, title)?.lines ?? []).map((line, index, lines) => ({
      ...line,
      colour,
      label: lines.length > 1 ? `${run.label}: ${line.label}` : run.label,
      dash: index ? [12 / index, 5] : undefined,
    })),
  );
}

for (const figure of document.querySelectorAll("figure[data-finding]")) {
  const run = runs[figure.dataset.run];
  const mark = marksOf(run)[figure.dataset.finding];
  const chart = chartOf(run, mark.chart);
  draw(figure, chart, inOwnColours(chart), [mark]);
}

for (const [title, chart] of new Map(runs.flatMap((run) => run.charts.map((chart) => [chart.title, chart])))) {
  const figure = document.querySelector(".grid").appendChild(document.createElement("figure"));
  figure.className = "card";
  const lines = runs.length > 1 ? overlaid(title) : inOwnColours(chart);
  const shows = (run, mark) => chartOf(run, title)?.lines.some((line) => mark.metrics.includes(line.metric));
  // The findings of several runs would cover each other, and each is marked on a chart of its own above.
  draw(figure, chart, lines, runs.length > 1 ? [] : marksOf(runs[0]).filter((mark) => shows(runs[0], mark)));
}

for (const button of document.querySelectorAll("[data-zoom]")) {
  const [first, last] = button.dataset.zoom.split(" ").map(Number);
  const margin = Math.max(5, (last - first) / 10);
  button.addEventListener("click", () => zoom([Math.max(0, first - margin), last + margin]));
}
reset.addEventListener("click", () => zoom(null));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => plots.forEach((plot) => plot.redraw(false)));
