// The record of expert load as a heat map. It comes from the admin routes, under their own key.

import { Caller, count, find, poll, sum } from "./shared.js";

// Red, green, blue and opacity, for no load, the layer's mean, and three times that or more.
const COLD = [76, 141, 255, 15];
const MEAN = [76, 141, 255, 170];
const HOT = [255, 170, 50, 255];

export class Experts {
  #admin = new Caller();
  #isCounted = false;
  #isRecording = false;
  #isRefused = false;
  #refreshNow = poll(() => this.#explainFailure(() => this.#refresh()), 3000);

  constructor() {
    find("#experts form").addEventListener("submit", (event) => {
      event.preventDefault();
      this.#admin.key = find("#admin-key").value;
      this.#isRefused = false;
      event.target.reset();
      this.#refreshNow();
    });
    find("#experts h2 button").addEventListener("click", () =>
      this.#explainFailure(async () => {
        const verb = this.#isRecording ? "stop" : "start";
        await this.#admin.call(`${verb}_expert_distribution_record`, { method: "POST" });
        this.#refreshNow();
      }),
    );
  }

  update(status) {
    const wasCounted = this.#isCounted;
    this.#isCounted = status.workers.some((worker) => worker.counts_experts);
    if (!this.#isCounted) {
      say("For a model with experts, start the workers with --expert-distribution-recorder-mode stat.");
    } else if (!wasCounted) {
      this.#refreshNow();
    }
  }

  async #refresh() {
    if (!this.#isCounted || this.#isRefused) return;
    const { data } = await this.#admin.read("dump_expert_distribution_record");
    this.#isRecording = data.some((worker) => worker.recording);
    find("#experts form").hidden = true;
    const button = find("#experts h2 button");
    button.textContent = this.#isRecording ? "Stop recording" : "Record";
    button.hidden = false;
    draw(addUp(data), this.#isRecording);
  }

  async #explainFailure(work) {
    try {
      await work();
    } catch (error) {
      this.#isRefused = [401, 403].includes(error.status);
      find("#experts form").hidden = error.status !== 401;
      if (error.status !== 401) say(error.message);
      else say(this.#admin.key ? "The server refused that key." : "The record needs the admin key.");
    }
  }
}

function say(text) {
  find("#experts .note").textContent = text;
}

// Each layer's counts, over all workers.
function addUp(workers) {
  const layers = new Map();
  for (const { name, counts } of workers.flatMap((worker) => worker.layers)) {
    layers.set(name, counts.map((tokens, expert) => tokens + (layers.get(name)?.[expert] ?? 0)));
  }
  return [...layers.values()];
}

function draw(layers, isRecording) {
  const canvas = find("#experts canvas");
  const total = sum(layers.map(sum));
  canvas.hidden = !total;
  if (!total) return say(isRecording ? "Recording. No tokens yet." : "Nothing has been recorded.");
  const ratios = layers.flatMap((counts) => {
    const mean = sum(counts) / counts.length || 1;
    return counts.map((tokens) => tokens / mean);
  });
  [canvas.width, canvas.height] = [layers[0].length, layers.length];
  const pixels = new ImageData(Uint8ClampedArray.from(ratios.flatMap(colour)), canvas.width);
  canvas.getContext("2d").putImageData(pixels, 0, 0);
  const busiest = ratios.reduce((a, b) => Math.max(a, b));
  say(
    `${canvas.height} layers down, ${canvas.width} experts across, ${count(total)} picks. ` +
      `Amber is 3× a layer's mean; the busiest is ${busiest.toFixed(1)}×.`,
  );
}

function colour(ratio) {
  const [from, to, part] = ratio < 1 ? [COLD, MEAN, ratio] : [MEAN, HOT, Math.min(1, (ratio - 1) / 2)];
  return from.map((value, channel) => value + part * (to[channel] - value));
}
