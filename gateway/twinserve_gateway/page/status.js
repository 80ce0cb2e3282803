// Asks for the key, then draws the gateway's figures and its workers once a second.

import { Chat } from "./chat.js";
import { Experts } from "./experts.js";
import { Caller, count, duration, element, find, percent, poll, sum } from "./shared.js";

const caller = new Caller();
const chat = new Chat(caller);
const experts = new Experts();
const refreshNow = poll(refresh, 1000);

find("#sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  caller.key = find("#api-key").value;
  event.target.reset();
  refreshNow();
});

async function refresh() {
  const triedKey = caller.key;
  let status;
  try {
    status = await caller.read("status");
  } catch (error) {
    if (error.status === 401) askForKey(triedKey);
    else showHealth("the gateway does not answer");
    find("main").classList.add("stale");
    return;
  }
  find("#sign-in").hidden = true;
  find("main").hidden = false;
  find("main").classList.remove("stale");
  find("#model").textContent = status.model;
  find("#gateway").textContent = `gateway on ${status.gateway}`;
  showHealth(status.problem);
  drawFigures(status);
  drawTier("prefill", status.workers, "queued_tokens");
  drawTier("decode", status.workers, "preemptions");
  chat.update(status);
  experts.update(status);
}

function askForKey(triedKey) {
  showHealth("locked");
  find("main").hidden = true;
  find("#sign-in").hidden = false;
  find("#sign-in-error").textContent = triedKey ? "The server refused that key." : "";
}

function showHealth(problem) {
  find("#health").textContent = problem ?? "serving";
  find("#health").classList.toggle("good", !problem);
}

function drawFigures({ history, workers, open, queued, failovers }) {
  for (const [id, field] of [["#output-rate", "output_tokens"], ["#prompt-rate", "prompt_tokens"]]) {
    const rates = history.map((second) => second[field]);
    const latest = rates.slice(-10);
    drawFigure(id, count(sum(latest) / (latest.length || 1)), rates);
  }
  const waits = history.map((second) => second.median_ttft_ms);
  const latest = waits.slice(-30).filter((wait) => wait !== null).sort((a, b) => a - b);
  drawFigure("#ttft", latest.length ? duration(latest[latest.length >> 1]) : "–", waits);

  const prefills = workers.filter((worker) => worker.role === "prefill");
  const total = (field) => sum(prefills.map((worker) => worker[field]));
  const counts = {
    "Open requests": count(open),
    "Awaiting a first token": count(queued),
    "Prefix cache hits": percent(total("cached_tokens") / (total("queried_tokens") || 1)),
    "Cache handed off": `${count(total("handoff_bytes") / 2 ** 20)} MiB`,
    Failovers: count(failovers),
  };
  find("#counts").replaceChildren(
    ...Object.entries(counts).flatMap(([name, n]) => [element("dt", "", name), element("dd", "", n)]),
  );
}

// `values` has one entry a second, and null where there is nothing to plot.
function drawFigure(id, headline, values) {
  find(`${id} b`).textContent = headline;
  const svg = find(`${id} svg`);
  const highest = Math.max(...values) || 1;
  const points = values.flatMap((value, x) => (value === null ? [] : [[x, 1 - value / highest]]));
  const shape = (tag, corners) => {
    const made = document.createElementNS(svg.namespaceURI, tag);
    made.setAttribute("points", corners.join(" "));
    return made;
  };
  svg.setAttribute("viewBox", `0 -0.1 ${Math.max(1, values.length - 1)} 1.1`);
  svg.setAttribute("preserveAspectRatio", "none");
  const floor = points.length ? [[points.at(-1)[0], 1], [points[0][0], 1]] : [];
  svg.replaceChildren(shape("polygon", [...points, ...floor]), shape("polyline", points));
}

function drawTier(role, allWorkers, ownField) {
  const workers = allWorkers.filter((worker) => worker.role === role);
  find(`#${role} h2 .note`).textContent = `${workers.length} worker${workers.length === 1 ? "" : "s"}`;
  const rows = workers.map((worker) => {
    const state = element("small", worker.state === "serving" ? "" : "bad");
    state.append(`${worker.state} · ${worker.id}`);
    const cells = [
      [worker.address, state],
      ...["running", "waiting", ownField].map((field) => [count(worker[field])]),
      meter(worker.page_usage),
      meter(worker.slot_usage),
    ];
    return element("tr", "", ...cells.map((cell) => element("td", "", ...cell)));
  });
  find(`#${role} tbody`).replaceChildren(...rows);
}

function meter(share) {
  const fill = element("div", "");
  fill.style.width = `${100 * share}%`;
  return [percent(share), element("div", "meter", fill)];
}
