// The pipeline, as a row of cards.

import { $, bytes, el, fill, meter, percent, sum } from "./dom.js";

// A label and a colour for each use of memory. The others count as working memory.
const USES = {
  weights: ["weights", "weights"],
  expert_cache: ["expert cache", "experts"],
  state: ["KV and state", "state"],
  draft_state: ["KV and state", "state"],
  checkpoints: ["checkpoints", "checkpoints"],
  spare: ["spare", "line"],
};
const WORKING = ["working", "other"];
const ORDER = ["weights", "experts", "state", "checkpoints", "other", "line"];

function memory(stage) {
  const groups = new Map();
  for (const [use, count] of Object.entries(stage.bytes)) {
    const [label, colour] = USES[use] ?? WORKING;
    if (count > 0) groups.set(colour, { label, colour, count: count + (groups.get(colour)?.count ?? 0) });
  }
  const parts = ORDER.flatMap((colour) => groups.get(colour) ?? []);
  const total = sum(parts, (part) => part.count);
  const keys = parts.map(({ label, colour, count }) =>
    el("li", { style: { "--colour": `var(--${colour})` } }, `${label} `, el("b", {}, bytes(count))),
  );
  const shares = parts.map((part) => [part.colour, part.count / total]);
  return meter("Memory", bytes(total), shares, el("ul.legend", {}, ...keys));
}

function card(stage) {
  const { index, layers, health, busy_share: busy } = stage;
  const head = el(
    "div.head",
    {},
    el("h2", {}, `Stage ${index}`),
    `layers ${layers[0]}–${layers[1]}`,
    el("span.badge", { "data-health": health }, health),
  );
  const process = stage.kernels && `process ${stage.pid}, ${stage.kernels} kernels`;
  const place = [stage.device, stage.device_model, stage.node].join(" · ");
  const body =
    health === "serving"
      ? [meter("Busy", percent(busy), [["verified", busy.toFixed(2)]]), memory(stage)]
      : [el("p.cause", {}, stage.error ?? "It restarts with the rest of the engine.")];
  return el(`li.panel.stage.${health}`, {}, head, el("p.note.place", { title: process }, place), ...body);
}

export function showStages({ stages }) {
  fill($("#stages"), ...stages.map(card));
}
