// The expert caches as heat maps: a row for each layer, and a column for each second of work.

import { begin, explain } from "./canvas.js";
import { $, el, fill, number, percent, plural, sum } from "./dom.js";

const COLUMNS = 60;
const LOWEST = 0.5; // a cache is judged by the top half of the range
const [LEFT, WHOLE, GAP, AXIS] = [50, 44, 8, 18]; // pixels
// Brighter with more misses in both themes, and readable without telling red from green.
const HEAT = [[250, 214, 80], [240, 130, 70], [190, 72, 122], [104, 62, 160], [44, 74, 150]];

const panel = $("#experts");
let caches = new Map(); // by stage: the latest counts of its layers, and the columns

const usesOf = (counts) => counts.hits + counts.fetches + counts.helper_hits + counts.cpu_misses;

function heat(hitRate) {
  const place = Math.max(0, (hitRate - LOWEST) / (1 - LOWEST)) * (HEAT.length - 1);
  const low = Math.min(Math.floor(place), HEAT.length - 2);
  const mixed = HEAT[low].map((value, band) => value + (HEAT[low + 1][band] - value) * (place - low));
  return `rgb(${mixed.map(Math.round)})`;
}

const since = (before) => (now, row) => ({
  hits: now.hits - before[row].hits,
  fetches: now.fetches - before[row].fetches,
  helper_hits: now.helper_hits - before[row].helper_hits,
  cpu_misses: now.cpu_misses - before[row].cpu_misses,
});

export function hearExperts({ stages }, isNew) {
  if (isNew) caches = new Map();
  for (const { index, expert_cache: cache } of stages.filter((stage) => stage.expert_cache)) {
    const known = caches.get(index) ?? { layers: cache.layers, columns: [], canvas: el("canvas") };
    const column = cache.layers.map(since(known.layers));
    const columns = sum(column, usesOf) > 0 ? [...known.columns, column] : known.columns;
    caches.set(index, { ...known, ...cache, columns: columns.slice(-COLUMNS) });
  }
}

function caption(index, { layers, slots, home, columns }) {
  const share = (rows, name) => percent(sum(rows, (row) => row[name]) / sum(rows, usesOf), 1);
  const lately = columns.length ? ` (${share(columns.slice(-5).flat(), "hits")} lately)` : "";
  const helped = layers.some((row) => row.helper_hits) ? `${share(layers, "helper_hits")} on the helper, ` : "";
  const misses = `${share(layers, "fetches")} fetched, ${helped}${share(layers, "cpu_misses")} on the CPU`;
  const rest = `${misses} · ${plural(slots, "slot")} · ${home}`;
  return [el("b", {}, `Stage ${index}: ${share(layers, "hits")} hits`), lately, el("br"), rest];
}

function drawMap({ canvas, layers, columns }) {
  const row = Math.min(18, Math.max(4, Math.floor(170 / layers.length)));
  const bottom = row * layers.length;
  const { pen, width, colour, label } = begin(canvas, bottom + AXIS);
  const first = LEFT + WHOLE + GAP;
  const step = (width - first) / COLUMNS;
  const seam = row > 5 ? 1 : 0;
  const columnAt = (place) => columns[place - (COLUMNS - columns.length)];
  const paint = (counts, left, right, y) => {
    pen.fillStyle = counts && usesOf(counts) ? heat(counts.hits / usesOf(counts)) : colour("well");
    pen.fillRect(Math.round(left), y, Math.round(right) - Math.round(left) - seam, row - seam);
  };
  layers.forEach((layer, index) => {
    const y = index * row;
    if (index % Math.ceil(16 / row) === 0) label(`layer ${layer.layer}`, 0, y + Math.max(row / 2, 5));
    paint(layer, LEFT, LEFT + WHOLE, y);
    for (let place = 0; place < COLUMNS; place++) {
      paint(columnAt(place)?.[index], first + place * step, first + (place + 1) * step, y);
    }
  });
  label("in all", LEFT + WHOLE / 2, bottom + 11, "center");
  label("each second of work, up to now", width, bottom + 11, "right");
  explain(canvas, (x, y) => {
    const index = Math.floor(y / row);
    const counts = (x < first ? layers : columnAt(Math.floor((x - first) / step)))?.[index];
    return counts && [
      `Layer ${layers[index].layer}, ${plural(layers[index].slots, "slot")}`,
      `${percent(counts.hits / usesOf(counts), 1)} of ${plural(usesOf(counts), "use")} hit`,
      `${number(counts.fetches)} fetched, ${number(counts.cpu_misses)} on the CPU`,
      ...(counts.helper_hits ? [`${number(counts.helper_hits)} on the helper`] : []),
    ];
  });
}

export function drawExperts({ stages }) {
  const serving = stages.every((stage) => stage.health === "serving");
  const note = serving ? "Not in use: each stage holds all its weights." : "No counts for now.";
  fill(panel.querySelector(".note"), caches.size ? "" : note);
  panel.querySelector(".scale").hidden = !caches.size;
  for (const [index, cache] of caches) {
    const map = cache.canvas.parentNode ?? el("div", {}, el("p.note"), cache.canvas);
    fill(map.firstChild, ...caption(index, cache));
  }
  const maps = [...caches.values()].map((cache) => cache.canvas.parentNode);
  const holder = panel.querySelector(".maps");
  const isSame = holder.children.length === maps.length && holder.firstChild === (maps[0] ?? null);
  if (!isSame) holder.replaceChildren(...maps);
  caches.forEach(drawMap);
}

panel.style.setProperty("--heat", `linear-gradient(90deg, ${HEAT.map((rgb) => `rgb(${rgb})`)})`);
