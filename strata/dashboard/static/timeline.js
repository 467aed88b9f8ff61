// Windows crossing the stages: a lane for each stage, and a thread that follows each window.

import { call } from "./api.js";
import { begin, explain, roundUp } from "./canvas.js";
import { $, duration, el, fill, number, percent, plural, sum } from "./dom.js";

const KEPT_WINDOWS = 8192;
const [LEFT, LANE, GAP, AXIS] = [56, 32, 14, 22]; // pixels
const WINDOW_PIXELS = 38; // what an unzoomed view gives the average window
const PAUSE_SECONDS = 1; // an unzoomed view does not reach back over a longer one

const canvas = $("#timeline canvas");
let windows = [];
let status = null;
let zoom = 1;
let held = null; // while paused: the windows, and the view of them
let view = null; // its end and span in seconds

export function hearWindows(news, isNew) {
  // After a gap, the lanes would show as idle a time that was only not fetched.
  const follows = !news.windows.length || news.windows[0].serial === windows.at(-1)?.serial + 1;
  windows = [...(isNew || !follows ? [] : windows), ...news.windows].slice(-KEPT_WINDOWS);
}

/** The latest burst of work, as far back as its windows stay wide enough to tell apart. */
function liveView(pixels) {
  const least = Math.max(0, windows.length - Math.round(pixels / WINDOW_PIXELS));
  let first = windows.length - 1;
  while (first > least && windows[first].sent - windows[first - 1].back < PAUSE_SECONDS) first--;
  const end = windows.at(-1).back;
  return { end, span: (end - windows[first].sent) * zoom };
}

/** The share of the view's busy time in which more than one stage worked. */
function overlap(shown, from, to) {
  const clamp = (at) => Math.min(Math.max(at, from), to);
  const edges = shown.flatMap(({ starts, seconds }) =>
    starts.flatMap((start, stage) => [[clamp(start), 1], [clamp(start + seconds[stage]), -1]]),
  );
  let [working, before, busy, together] = [0, from, 0, 0];
  for (const [at, change] of edges.sort((a, b) => a[0] - b[0])) {
    if (working > 0) busy += at - before;
    if (working > 1) together += at - before;
    [working, before] = [working + change, at];
  }
  return together / busy;
}

function summary(shown) {
  const counts = ["prompt", "verified", "guessed", "discarded"]
    .map((kind) => [sum(shown, (each) => each.kind === kind), kind])
    .filter(([count]) => count)
    .map(([count, kind]) => `${number(count)} ${kind}`);
  if (!counts.length) return "No windows in view.";
  const sentences = [`${duration(view.span)} in view: ${counts.join(", ")}.`];
  if (status.stages.length > 1) {
    const share = percent(overlap(shown, view.end - view.span, view.end));
    sentences.push(`Stages overlap for ${share} of their working time.`);
  }
  if (shown.length < canvas.clientWidth / 20) sentences.push("Numbers are rows.");
  const idle = status.now - view.end;
  if (!held && idle > 2) sentences.push(`The last came back ${duration(Math.round(idle))} ago.`);
  return sentences.join(" ");
}

const top = (stage) => stage * (LANE + GAP);

function drawAxis({ width, label, box }, height) {
  const step = roundUp((view.span / (width - LEFT)) * 90);
  for (let ago = 0; ago <= view.span; ago += step) {
    const x = Math.round(width - 1 - (ago / view.span) * (width - LEFT));
    box("line", x, 0, 1, height - AXIS + 4);
    label(ago ? `−${duration(ago)}` : "0", x, height - 8, ago ? "center" : "right");
  }
}

function hatching({ pen, colour }) {
  const tile = new OffscreenCanvas(6, 6).getContext("2d");
  tile.fillStyle = colour("discarded");
  for (let at = 0; at < 6; at++) tile.fillRect(at, 5 - at, 1.5, 1);
  return pen.createPattern(tile.canvas, "repeat");
}

function drawWindows(paper, shown) {
  const { pen, width, colour, label } = paper;
  const scale = (width - LEFT) / view.span;
  const x = (at) => width - (view.end - at) * scale;
  const hatch = hatching(paper);
  const roomy = sum(shown, (each) => Math.max(...each.seconds)) * scale > 6 * shown.length;
  for (const { kind, rows, starts, seconds } of shown) {
    pen.strokeStyle = colour(kind);
    starts.forEach((start, stage) => {
      const [left, y] = [x(start), top(stage)];
      const size = Math.max(seconds[stage] * scale - (roomy ? 1.5 : 0), roomy ? 1 : 0.3);
      pen.fillStyle = kind === "discarded" && roomy ? hatch : colour(kind);
      pen.beginPath();
      pen.roundRect(left, y + 0.5, size, LANE - 1, roomy ? 3 : 0);
      pen.fill();
      if (!roomy) return;
      if (stage) {
        pen.moveTo(x(starts[stage - 1] + seconds[stage - 1]) - 2, y - GAP);
        pen.lineTo(left + 1, y + 1);
      }
      pen.stroke();
      if (kind !== "discarded" && size > pen.measureText(rows).width + 4) {
        label(rows, left + size / 2, y + LANE / 2 + 1, "center", "panel");
      }
    });
  }
}

function describe(shown, x, y) {
  const perPixel = view.span / (canvas.clientWidth - LEFT);
  const [at, stage] = [view.end - (canvas.clientWidth - x) * perPixel, Math.floor(y / (LANE + GAP))];
  const found = shown.findLast(({ starts }) => starts[stage] <= at + perPixel);
  if (x < LEFT || !found || at > found.starts[stage] + found.seconds[stage] + 2 * perPixel) return null;
  const drafts = found.drafted ? `, ${found.accepted} of ${plural(found.drafted, "draft")} kept` : "";
  return [
    `Window ${number(found.serial)}: ${found.kind}`,
    `${plural(found.rows, "row")} of ${plural(found.segments, "slot")}`,
    `${plural(found.tokens, "token")} out${drafts}`,
    `${duration(found.seconds[stage])} on stage ${stage}, ${duration(found.back - found.sent)} in all`,
  ];
}

export function drawTimeline(latest = status) {
  status = latest;
  const height = top(status.stages.length) - GAP + AXIS;
  const paper = begin(canvas, height);
  const { pen, width, label, box } = paper;
  for (const { index, health } of status.stages) {
    label(`stage ${index}`, 0, top(index) + LANE / 2, "left", health === "dead" ? "bad" : "muted");
    box("well", LEFT, top(index), width - LEFT, LANE);
  }
  const all = held?.windows ?? windows;
  if (!all.length) {
    view = null;
    return fill($("#timeline-note"), "No windows yet. Send a request, or use the chat box.");
  }
  view = held?.view ?? liveView(width - LEFT);
  const shown = all.filter((each) => each.back > view.end - view.span && each.sent < view.end);
  drawAxis(paper, height);
  pen.beginPath();
  pen.rect(LEFT, 0, width, height);
  pen.clip();
  drawWindows(paper, shown);
  explain(canvas, (x, y) => view && describe(shown, x, y));
  fill($("#timeline-note"), summary(shown));
}

function hold(on) {
  held = on && view ? (held ?? { windows, view }) : null;
  $("#pause").textContent = held ? "Resume" : "Pause";
}

function zoomBy(factor) {
  if (!view || Math.abs(Math.log2(zoom * factor)) > 9) return;
  zoom *= factor;
  if (held) held.view = { end: view.end - (view.span * (1 - factor)) / 2, span: view.span * factor };
  drawTimeline();
}

$("#zoom-in").onclick = () => zoomBy(1 / 2);
$("#zoom-out").onclick = () => zoomBy(2);
$("#pause").onclick = () => {
  hold(!held);
  drawTimeline();
};

canvas.addEventListener("pointermove", (event) => {
  if (!(event.buttons & 1 && event.movementX && view)) return;
  hold(true);
  const end = view.end - (event.movementX * view.span) / (canvas.clientWidth - LEFT);
  const [first, last] = [held.windows[0].back, held.windows.at(-1).back];
  held.view = { ...view, end: Math.min(Math.max(end, first), last) };
  drawTimeline();
});

$("#save").onclick = async () => {
  try {
    const href = URL.createObjectURL(await (await call("v1/trace")).blob());
    el("a", { href, download: "strata-trace.json" }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  } catch (error) {
    alert(`The trace was not saved: ${error.message}`);
  }
};
