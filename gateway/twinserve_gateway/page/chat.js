// One prompt, its streamed reply, and where its time went.

import { count, duration, element, find } from "./shared.js";

const PHASES = ["queue", "prefill", "handoff", "decode"];
const MAX_TOKENS = 256;

export class Chat {
  #caller;
  #canChat = false;
  #running = null;

  constructor(caller) {
    this.#caller = caller;
    find("#chat form").addEventListener("submit", (event) => {
      event.preventDefault();
      if (this.#running) this.#running.abort();
      else this.#send(find("#prompt").value);
    });
  }

  update(status) {
    this.#canChat = status.can_chat;
    find("#chat").hidden = !status.has_tokenizer;
  }

  async #send(prompt) {
    this.#running = new AbortController();
    find("#chat button").textContent = "Stop";
    find("#timings").hidden = true;
    for (const part of ["#reasoning", "#answer", "#chat .error"]) find(part).replaceChildren();
    const [path, input] = this.#canChat
      ? ["v1/chat/completions", { messages: [{ role: "user", content: prompt }] }]
      : ["v1/completions", { prompt }];
    const stream_options = { include_usage: true, include_timings: true };
    const body = JSON.stringify({ ...input, max_tokens: MAX_TOKENS, stream: true, stream_options });
    try {
      const options = { method: "POST", body, signal: this.#running.signal };
      const response = await this.#caller.call(path, options);
      for await (const event of events(response)) show(event, response.headers.get("x-request-id"));
    } catch (error) {
      if (error.name !== "AbortError") find("#chat .error").textContent = error.message;
    }
    this.#running = null;
    find("#chat button").textContent = "Send";
  }
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read; !(read = await reader.read()).done; ) {
    const pieces = (unfinished + read.value).split("\n\n");
    unfinished = pieces.pop();
    for (const data of pieces.map((piece) => piece.slice("data: ".length))) {
      if (data !== "[DONE]") yield JSON.parse(data);
    }
  }
}

function show({ error, choices, timings, usage }, requestId) {
  if (error) throw new Error(error.message);
  for (const { delta, text } of choices) {
    find("#reasoning").append(delta?.reasoning_content ?? "");
    find("#answer").append(delta?.content ?? text ?? "");
  }
  if (!timings) return;
  const bars = PHASES.map((phase) => {
    const bar = element("div", phase);
    bar.style.flex = `${1000 * timings[`${phase}_ms`]} 0 0`;
    return bar;
  });
  const labels = PHASES.map((phase) =>
    element("li", phase, `${phase} `, element("b", "", duration(timings[`${phase}_ms`]))),
  );
  find("#timings .phases").replaceChildren(...bars);
  find("#timings ul").replaceChildren(...labels);
  find("#timings .note").textContent =
    `${count(usage.prompt_tokens)} tokens in (${count(usage.prompt_tokens_details.cached_tokens)} ` +
    `cached), ${count(usage.completion_tokens)} out · request ${requestId}`;
  find("#timings").hidden = false;
}
