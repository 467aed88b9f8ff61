// Speed and acceptance over the last two minutes.

import { begin, explain, roundUp } from "./canvas.js";
import { $, figure, fill, percent, rate, sum } from "./dom.js";

const SPAN_SECONDS = 120;
const RECENT_SECONDS = 5; // of work, in a figure; and on the clock, in a point of a line
const JOINED_SECONDS = 5; // points that are further apart get no line
const [HEIGHT, TOP, AXIS, MARGIN] = [104, 6, 18, 38]; // pixels

// Each line is one count of a second over another.
const line = (label, colour, part, whole) => ({ label, colour, part, whole });
const SPEED = [
  line("decode", "verified", "decode_tokens", "decode_seconds"),
  line("prompt", "prompt", "prompt_tokens", "prompt_seconds"),
];
const ACCEPTANCE = [
  line("drafts accepted", "verified", "accepted", "drafted"),
  line("guesses held", "guessed", "held_guesses", "guesses"),
];

const compact = new Intl.NumberFormat("en", { notation: "compact" });
let history = [];

export function hearHistory(status, isNew) {
  const first = status.history[0]?.at ?? Infinity;
  const kept = isNew ? [] : history.filter((second) => second.at < first);
  history = [...kept, ...status.history].slice(-SPAN_SECONDS - 1);
}

const secondsOf = ({ whole }) => history.filter((second) => second[whole] > 0);

const ratio = ({ part, whole }, seconds) =>
  sum(seconds, (second) => second[part]) / sum(seconds, (second) => second[whole]);
const recent = (each) => ratio(each, secondsOf(each).slice(-RECENT_SECONDS));
const upTo = (end) => history.filter(({ at }) => at <= end && at > end - RECENT_SECONDS);

function drawLine({ pen, colour }, ink, points) {
  pen.strokeStyle = pen.fillStyle = colour(ink);
  pen.lineWidth = 1.75;
  pen.lineJoin = "round";
  const joined = (a, b) => a && b && b.at - a.at <= JOINED_SECONDS;
  const [path, dots] = [new Path2D(), new Path2D()];
  points.forEach((point, index) => {
    const follows = joined(points[index - 1], point);
    path[follows ? "lineTo" : "moveTo"](point.x, point.y);
    if (!follows && !joined(point, points[index + 1])) dots.roundRect(point.x - 2, point.y - 2, 4, 4, 2);
  });
  pen.stroke(path);
  pen.fill(dots);
}

/** With no `most`, each line has a scale of its own: the first at the left, the second at the right. */
function drawChart(panel, lines, now, format, most) {
  const figures = lines.map((each) => figure(each.label, format(recent(each)), each.colour));
  fill(panel.querySelector("dl"), ...figures);
  const canvas = panel.querySelector("canvas");
  const paper = begin(canvas, HEIGHT);
  const { width, label, box } = paper;
  const [right, bottom] = [width - (most ? 3 : MARGIN - 8), HEIGHT - AXIS];
  const x = (at) => right - ((Math.floor(now) - at) / SPAN_SECONDS) * (right - MARGIN);
  const y = (share) => bottom - share * (bottom - TOP);
  for (const share of [0, 0.5, 1]) box("line", MARGIN, Math.round(y(share)), right - MARGIN, 1);
  label("−2 min", MARGIN, HEIGHT - 6);
  label("now", right, HEIGHT - 6, "right");
  lines.forEach((each, index) => {
    const seconds = secondsOf(each).filter((second) => x(second.at) >= MARGIN);
    const values = seconds.map(({ at }) => ratio(each, upTo(at)));
    const top = most ?? 2 * roundUp(Math.max(2, ...values) / 2);
    const points = seconds.map(({ at }, place) => ({ at, x: x(at), y: y(values[place] / top) }));
    drawLine(paper, each.colour, points);
    if (most ? index : !values.length) return;
    for (const share of [0, 0.5, 1]) {
      const text = most ? format(share) : compact.format(share * top);
      const place = index ? [right + 6, y(share), "left"] : [MARGIN - 6, y(share), "right"];
      label(text, ...place, most ? "muted" : each.colour);
    }
  });
  explain(canvas, (pointer) => {
    const second = history.find(({ at }) => Math.abs(x(at) - pointer) <= (x(1) - x(0)) / 2);
    if (!second) return null;
    const values = lines.map((each) => `${each.label}: ${format(ratio(each, upTo(second.at)))}`);
    return [`${Math.floor(now) - second.at} s ago`, ...values];
  });
}

export function drawCharts({ now }) {
  drawChart($("#speed"), SPEED, now, rate);
  drawChart($("#acceptance"), ACCEPTANCE, now, percent, 1);
}
