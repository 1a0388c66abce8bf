"use strict";
// Reading values and zooming, by mouse, touch and keyboard.

const SHORTEST_DRAG = 8; // pixels
const FEWEST_STEPS = 2; // in view
const reset = document.getElementById("reset");
let gesture = null; // while a chart is pressed: that chart, and each pointer's first step and its places

const chartAt = (element) => charts.find((chart) => chart.figure.contains(element));
const pageRange = () => joinedRange(charts.flatMap((chart) => chart.lines));

function moveCursor(step) {
  view.cursor = step;
  charts.forEach(showValues);
}

// Shows these steps in every chart, as far as they are within `limits`. Null shows all.
function zoom(steps, limits) {
  view.zoom = null;
  const width = steps && Math.max(steps[1] - steps[0], FEWEST_STEPS);
  if (steps && width < limits[1] - limits[0]) {
    const min = clamp((steps[0] + steps[1] - width) / 2, limits[0], limits[1] - width);
    view.zoom = [min, min + width];
    reset.textContent = `Steps ${whole(Math.ceil(min))} to ${whole(Math.floor(min + width))} · Reset zoom`;
  }
  reset.hidden = !view.zoom;
  for (const chart of charts) {
    const [min, max] = visibleRange(chart);
    chart.plot.setScale("x", { min, max });
  }
}

// The logged step nearest to `step` in a chart, or `step` itself if there is none near.
function snapped(chart, step) {
  const [min, max] = visibleRange(chart);
  const near = shownLines(chart).map((line) => line.steps[rowNear(chart, line, step)]);
  const inView = near.filter((own) => own >= min && own <= max);
  return inView.sort((a, b) => Math.abs(a - step) - Math.abs(b - step))[0] ?? Math.round(step);
}

const placeOf = (event, chart) => clamp(event.clientX - chart.plot.over.getBoundingClientRect().left, 0, chart.width);
const stepAt = (place, chart) => chart.plot.posToVal(place, "x");

function press(event) {
  const chart = event.target.closest(".plot") && chartAt(event.target);
  if (!chart || event.button || (gesture && gesture.chart != chart)) return;
  const place = placeOf(event, chart);
  gesture ??= { chart, pointers: new Map() };
  gesture.pointers.set(event.pointerId, { step: stepAt(place, chart), start: place, place });
  gesture.isPinch ||= gesture.pointers.size > 1;
  chart.selection.hidden = true;
  moveCursor(snapped(chart, stepAt(place, chart)));
}

function move(event) {
  const pointer = gesture?.pointers.get(event.pointerId);
  const chart = pointer ? gesture.chart : event.target.closest(".plot") && chartAt(event.target);
  if (!chart) return void (view.cursor != null && event.pointerType == "mouse" && moveCursor(null));
  const place = placeOf(event, chart);
  if (pointer) pointer.place = place;
  if (pointer && gesture.isPinch) return pinch(chart, ...gesture.pointers.values());
  if (pointer) {
    chart.selection.hidden = Math.abs(place - pointer.start) < SHORTEST_DRAG;
    chart.selection.style.cssText = `left: ${Math.min(place, pointer.start)}px; width: ${Math.abs(place - pointer.start)}px`;
  }
  moveCursor(snapped(chart, stepAt(place, chart)));
}

// Keeps under each finger the step on which it came down.
function pinch(chart, first, second) {
  const stepsPerPixel = second && (second.step - first.step) / (second.place - first.place);
  if (!(stepsPerPixel > 0)) return;
  const min = first.step - first.place * stepsPerPixel;
  zoom([min, min + chart.width * stepsPerPixel], chart.range);
}

function release(event) {
  const pointer = gesture?.pointers.get(event.pointerId);
  if (!pointer) return;
  const { chart, pointers } = gesture;
  if (event.type == "pointerup" && !chart.selection.hidden) {
    zoom([pointer.step, stepAt(pointer.place, chart)].sort((a, b) => a - b), chart.range);
  }
  chart.selection.hidden = true;
  pointers.delete(event.pointerId);
  if (!pointers.size) gesture = null;
}

// Moves the cursor to a logged step. A zoomed view follows it past its edge, and keeps its width.
function walk(chart, choose) {
  const steps = chart.plot.data[0];
  const [min, max] = view.zoom ?? chart.range;
  const from = view.cursor >= min && view.cursor <= max ? view.cursor : null;
  const step = steps[clamp(choose(steps, from), 0, steps.length - 1)];
  const shift = step - clamp(step, min, max);
  view.cursor = step;
  if (shift) zoom([min + shift, max + shift], pageRange());
  else moveCursor(step);
}

function scale(chart, factor) {
  const [min, max] = visibleRange(chart);
  const centre = clamp(view.cursor ?? (min + max) / 2, min, max);
  zoom([centre + (min - centre) * factor, centre + (max - centre) * factor], chart.range);
}

function pressKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const chart = event.target.matches(".plot") && chartAt(event.target);
  const [min, max] = chart ? visibleRange(chart) : [];
  const stride = event.shiftKey ? (max - min) / 10 : 0;
  const keys = {
    ArrowLeft: () => walk(chart, (steps, from) => firstFrom(steps, from == null ? Math.floor(max) + 1 : from - stride) - 1),
    ArrowRight: () => walk(chart, (steps, from) => firstFrom(steps, from == null ? min : Math.floor(from + stride) + 1)),
    Home: () => walk(chart, () => 0),
    End: () => walk(chart, (steps) => steps.length),
    "+": () => scale(chart, 0.5),
    "=": () => scale(chart, 0.5),
    "-": () => scale(chart, 2),
    0: () => zoom(null),
  };
  if (event.key == "Escape") zoom(null);
  if (!chart || !keys[event.key]) return;
  event.preventDefault();
  keys[event.key]();
}

function click({ target }) {
  const entry = target.closest(".legend button");
  if (entry) {
    if (!view.hiddenLines.delete(entry.id)) view.hiddenLines.add(entry.id);
    drawCharts((chart) => chart.figure.contains(entry));
  } else if (target.dataset.zoom) {
    const [first, last] = target.dataset.zoom.split(" ").map(Number);
    const margin = Math.max(5, (last - first) / 10);
    zoom([first - margin, last + margin], pageRange());
  } else if (target == reset) {
    zoom(null);
  }
}

function listen() {
  const handlers = { pointerdown: press, pointermove: move, keydown: pressKey, click };
  for (const [type, handler] of Object.entries(handlers)) document.body.addEventListener(type, handler);
  for (const type of ["pointerup", "pointercancel"]) addEventListener(type, release); // beside the page, too
  addEventListener("dblclick", ({ target }) => target.closest(".plot") && zoom(null));
  addEventListener("toggle", () => drawCharts(), true);
  const isResized = ({ holder, plot }) => holder.clientWidth != plot.width;
  new ResizeObserver(() => drawCharts(isResized)).observe(document.body);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => drawCharts(() => true));
}
