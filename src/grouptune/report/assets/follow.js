"use strict";
// Starts the page, and keeps it in step with its file while the run trains.
//
// A page that was opened from disk may not fetch anything, but it may frame its own file. The framed copy draws nothing,
// and hands its content to the page, which replaces the parts that have changed.

const PAUSE = 2000; // milliseconds between two looks at the file
const PAUSE_AFTER_TRAINING = 10000; // the run may be resumed
const main = document.querySelector("main");
const sources = new Map([...main.children].map((part) => [part.id, part.outerHTML])); // as they were before drawing

function isInView(element) {
  const { top, bottom } = element.getBoundingClientRect();
  return bottom > 0 && top < innerHeight;
}

// Notes where the reader is, and returns a function that brings them back there.
function bookmark() {
  const focused = document.activeElement.id;
  const anchors = [...main.querySelectorAll(":scope > section[id], article[id], figure[id], details[id]")]
    .filter((element) => scrollY > 0 && element.checkVisibility() && isInView(element))
    .map((element) => [element.id, element.getBoundingClientRect().top])
    .sort((a, b) => Math.abs(a[1]) - Math.abs(b[1]));
  return () => {
    const [id, top] = anchors.find(([own]) => document.getElementById(own)) ?? [];
    if (id) scrollBy(0, document.getElementById(id).getBoundingClientRect().top - top);
    document.getElementById(focused)?.focus({ preventScroll: true });
  };
}

// What was open stays open. A step whose answers are being read stays too, though the selection has moved on.
function carryOver(old, part, inView) {
  const beingRead = [...old.querySelectorAll("details.step[open]")].filter((step) => inView.has(step));
  for (const details of part.querySelectorAll("details[id]")) {
    details.open = old.querySelector(`#${details.id}`)?.open ?? (details.open && !beingRead.length);
  }
  const number = (step) => Number(step.id.split("-").at(-1));
  for (const step of beingRead.filter((own) => !part.querySelector(`#${own.id}`))) {
    part.insertBefore(step, [...part.querySelectorAll("details.step")].find((own) => number(own) < number(step)) ?? null);
  }
}

function update(html) {
  const parts = [...Object.assign(document.createElement("template"), { innerHTML: html }).content.children];
  const changed = parts.filter((part) => part.outerHTML != sources.get(part.id));
  if (!changed.length) return;
  const goBack = bookmark();
  const inView = new Set([...main.querySelectorAll("details.step")].filter(isInView));
  for (const old of [...main.children].filter((own) => !parts.some((part) => part.id == own.id))) {
    sources.delete(old.id);
    old.remove();
  }
  for (const part of changed) {
    const old = document.getElementById(part.id);
    sources.set(part.id, part.outerHTML);
    if (old) carryOver(old, part, inView);
    old?.remove();
    main.insertBefore(part, main.children[parts.indexOf(part)] ?? null);
  }
  drawCharts();
  queueMicrotask(goBack); // after uPlot has drawn, which fills the legends and so changes their heights
  showAge();
}

// A killed run cannot say that it has ended, so the page says how old its news is.
function showAge() {
  const status = document.getElementById("training");
  if (!status) return;
  const seconds = Math.max(0, (Date.now() - status.dataset.written) / 1000);
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([own]) => seconds >= 2 * own) ?? [1, "s"];
  status.querySelector("time").textContent = `, as of ${Math.floor(seconds / size)} ${unit} ago`;
}

function follow() {
  let frame = null;
  addEventListener("message", ({ source, data }) => source && source == frame?.contentWindow && !gesture && update(data));
  function look() {
    const address = new URL(location);
    address.searchParams.set("copy", Date.now()); // which also gets past any cache
    frame?.remove(); // a new frame adds nothing to the browser's history
    frame = document.body.appendChild(Object.assign(document.createElement("iframe"), { src: address, hidden: true }));
    frame.addEventListener("load", wait, { once: true }); // also if the file is missing
  }
  function wait() {
    // A tab that is not shown gets no animation frames, and so costs nothing.
    setTimeout(() => requestAnimationFrame(look), document.getElementById("training") ? PAUSE : PAUSE_AFTER_TRAINING);
  }
  wait();
  showAge();
  setInterval(showAge, 1000);
}

if (parent != window && new URLSearchParams(location.search).has("copy")) {
  parent.postMessage(main.innerHTML, location.protocol == "file:" ? "*" : location.origin);
} else {
  drawCharts();
  listen();
  if (document.getElementById("training")) follow();
}
