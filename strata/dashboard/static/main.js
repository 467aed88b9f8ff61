// Asks for the status once a second while the page is in view, and hands it to the panels.

import { call, hasKey, setKey } from "./api.js";
import { drawCharts, hearHistory } from "./charts.js";
import "./chat.js";
import { showConfig } from "./config.js";
import { $, fill, plural } from "./dom.js";
import { drawExperts, hearExperts } from "./experts.js";
import { showSlots } from "./slots.js";
import { showStages } from "./stages.js";
import { drawTimeline, hearWindows } from "./timeline.js";

const POLL_MS = 1000;
const WAIT_MS = 15_000; // the server itself waits 5 s for a silent stage
const LEAST_PIXELS = 160; // narrower, or hidden, the canvases have no room to draw in

let latest = null;
let after = 0;

const get = async (path) => (await call(path, { signal: AbortSignal.timeout(WAIT_MS) })).json();

function announce(health, state, message = "") {
  $("#state").dataset.health = $("#banner").dataset.health = health;
  $("#banner").hidden = !message;
  fill($("#state"), state);
  fill($("#banner"), message);
}

function announceEngine({ failure, last_failure, restarts, stages, driver }) {
  if (failure) return announce("dead", "not serving", `The engine is restarting: ${failure}`);
  const silent = stages.find((stage) => stage.health === "silent");
  if (silent || !driver) {
    return announce("silent", "stalled", silent?.error ?? "the driver does not answer");
  }
  announce("serving", restarts ? `serving, after ${plural(restarts, "restart")}` : "serving");
  $("#state").title = last_failure ?? "";
}

function draw() {
  if (!latest || $("main").clientWidth < LEAST_PIXELS) return;
  drawTimeline(latest);
  drawCharts(latest);
  drawExperts(latest);
}

async function refresh() {
  const status = await get(`v1/status?run=${latest?.run ?? ""}&after=${after}`);
  const isNew = status.run !== latest?.run;
  if (isNew) showConfig(await get("v1/config"));
  after = status.windows.at(-1)?.serial ?? (isNew ? 0 : after);
  latest = status;
  for (const hear of [hearWindows, hearHistory, hearExperts]) hear(status, isNew);
  document.title = `${status.model} · Strata`;
  fill($("#model"), status.model);
  $("main").hidden = false;
  $("main").classList.remove("stale");
  announceEngine(status);
  showStages(status);
  showSlots(status);
  draw();
}

function askForKey() {
  announce("locked", "locked");
  $("main").hidden = true;
  $("#unlock").hidden = false;
  if (hasKey()) $("#key-note").textContent = "The server refused that key.";
  $("#key").select();
}

async function poll() {
  try {
    if (!document.hidden) await refresh();
  } catch (error) {
    if (error.status === 401) return askForKey();
    $("main").classList.add("stale");
    if (error.status === 503) announce("loading", "loading", `Not ready yet: ${error.message}.`);
    else announce("offline", "offline", `No status from the server (${error.message}). Retrying.`);
  }
  setTimeout(poll, POLL_MS);
}

$("#unlock").onsubmit = (event) => {
  event.preventDefault();
  setKey($("#key").value.trim());
  $("#unlock").hidden = true;
  poll();
};
addEventListener("resize", draw);
matchMedia("(prefers-color-scheme: dark)").onchange = draw;
poll();
