// The end of a log, as it grows. Codes for colours and the cursor are dropped, a carriage return overwrites its line as
// a progress bar expects, and any other control character is spelled out.

import { get } from "./api.js";
import { h } from "./dom.js";

const MOST_LINES = 2000;
const LONGEST_LINE = 4000;
const PATIENCE = 300;
const CODES = /\x1b\[[0-?]*[ -/]*[@-~]/g;

/** What a terminal would be left showing. A final carriage return is kept, since more may follow it. */
function visible(raw) {
  const line = raw.replace(CODES, "");
  const last = line.split("\r").findLast(Boolean) ?? "";
  return (last.length > LONGEST_LINE ? `${last.slice(0, LONGEST_LINE)}…` : last) + (line.endsWith("\r") ? "\r" : "");
}

export class Log {
  #path; #params; #reading;
  #offset = 0;
  #decoder = new TextDecoder();
  #lines = [];
  #first = 0; // the number of the first line that is kept
  #partial = "";
  #drained = false; // its node has no more, though the head may have
  #done = false;
  #cut = false;
  #problem = "Reading it…";

  constructor(path, params = {}) {
    this.#path = path;
    this.#params = params;
  }

  /** A slow node must not hold up the page. Reads that overlap are one, or else each would add the same lines. */
  read() {
    this.#reading ??= this.#read().finally(() => (this.#reading = null));
    return Promise.race([this.#reading, new Promise((resolve) => setTimeout(resolve, PATIENCE))]);
  }

  async #read() {
    try {
      while (!this.#done) {
        const chunk = await get(this.#path, { ...this.#params, offset: this.#offset, drained: this.#drained || null });
        this.#take(chunk);
        this.#problem = "";
        if (!chunk.final) return;
        [this.#done, this.#drained] = [this.#drained, true];
      }
    } catch (error) {
      this.#problem = error.message;
    }
  }

  #take({ offset, data }) {
    const bytes = Uint8Array.from(atob(data), (character) => character.charCodeAt(0));
    if (offset !== this.#offset) {
      this.#first += this.#lines.length + 1;
      [this.#lines, this.#partial, this.#decoder, this.#cut] = [[], "", new TextDecoder(), offset > 0];
    }
    this.#offset = offset + bytes.length;
    const lines = (this.#partial + this.#decoder.decode(bytes, { stream: true })).split("\n");
    this.#partial = visible(lines.pop());
    this.#lines = this.#lines.concat(lines.map(visible));
    const surplus = this.#lines.splice(0, Math.max(0, this.#lines.length - MOST_LINES)).length;
    this.#first += surplus;
    this.#cut ||= surplus > 0;
  }

  /** It follows the end, unless the reader has scrolled away from that. */
  view(whenEmpty, whenCut) {
    const lines = this.#partial ? [...this.#lines, this.#partial] : this.#lines;
    const around = (element, fill) => {
      const following = element.scrollHeight - element.scrollTop - element.clientHeight < 8;
      fill();
      if (following) element.scrollTop = element.scrollHeight;
    };
    return [
      this.#problem && h("p.note", { key: "problem" }, this.#problem),
      this.#cut && h("p.note", { key: "cut" }, whenCut),
      lines.length
        ? h("div.log", { key: JSON.stringify(this.#params), tabindex: 0, role: "region", "aria-label": "Output", around },
            lines.map((line, place) => h("div", { key: this.#first + place }, line.replace("\r", ""))))
        : !this.#problem && h("p.note", whenEmpty),
    ];
  }
}
