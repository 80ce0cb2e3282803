// Whatever the server says enters the page as text nodes, never as markup.

export const find = (selector) => document.querySelector(selector);

export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

export const count = (value) => value.toLocaleString("en", { maximumFractionDigits: 0 });
export const percent = (share) => `${(100 * share).toFixed(share && share < 0.1 ? 1 : 0)}%`;
export const duration = (ms) => (ms < 1000 ? `${count(ms)} ms` : `${(ms / 1000).toFixed(1)} s`);
export const sum = (values) => values.reduce((total, value) => total + value, 0);

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

// Calls the gateway with one key, which is kept only in this object.
export class Caller {
  key = "";

  async call(path, options = {}) {
    const headers = { "Content-Type": "application/json" };
    if (this.key) headers.Authorization = `Bearer ${this.key}`;
    const response = await fetch(path, { headers, cache: "no-store", ...options });
    if (response.ok) return response;
    const body = await response.json().catch(() => null);
    throw new Refusal(response.status, body?.error?.message ?? `HTTP ${response.status}`);
  }

  async read(path) {
    return (await this.call(path, { signal: AbortSignal.timeout(10_000) })).json();
  }
}

// Runs `work` while the page is visible, one run at a time. The result asks for a run now.
export function poll(work, periodMs) {
  let wake, isWanted;
  (async () => {
    for (;;) {
      isWanted = false;
      if (!document.hidden) await work();
      if (!isWanted) await new Promise((resolve) => setTimeout((wake = resolve), periodMs));
    }
  })();
  return () => {
    isWanted = true;
    wake?.();
  };
}
