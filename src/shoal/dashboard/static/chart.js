// One queue's use over time, against its guarantee and its maximum.

import { h } from "./dom.js";
import { counted, duration, number } from "./format.js";

const [USED, OPPORTUNISTIC, GUARANTEE, MAXIMUM] = [0, 1, 2, 3];
const HEADROOM = 2.5; // a maximum further than this above all else would flatten the chart, so it is only named
const LABEL_GAP = 26; // percent of the height

/** `points` are pairs of a time and the four levels. Each holds until the next, and the last is at `end`. */
export function chart(points, start, end, unit) {
  const shown = points.slice(Math.max(0, points.findLastIndex(([time]) => time <= start)));
  const latest = shown.at(-1)[1];
  const peak = Math.max(...shown.map(([, level]) => level[USED] + level[OPPORTUNISTIC]));
  const needed = Math.max(peak, ...shown.map(([, level]) => level[GUARANTEE]));
  const fits = latest[MAXIMUM] <= needed * HEADROOM || !needed;
  const top = (fits ? Math.max(needed, latest[MAXIMUM]) : needed * 1.6) || 1;
  const x = (time) => (100 * Math.min(1, Math.max(0, (time - start) / (end - start)))).toFixed(2);
  const y = (amount) => 100 - (100 * amount) / top;
  const steps = (pick) => shown.map(([time, level], place) => `${place ? "H" : "M"}${x(time)}${place ? "V" : " "}${y(pick(level)).toFixed(2)}`).join("");
  const area = (kind, pick) => h("path", { class: kind, d: `${steps(pick)}V100H${x(shown[0][0])}Z` });
  const line = (kind, pick) => h("path", { class: `line ${kind}`, d: steps(pick) });

  const high = fits ? y(latest[MAXIMUM]) : 0;
  const low = Math.max(y(latest[GUARANTEE]), Math.min(high, 100 - LABEL_GAP) + LABEL_GAP);
  const summary = `At most ${counted(peak, unit)} in the last ${duration(end - start)}`;
  return h("div.chart",
    h("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": summary },
      h("title", summary),
      area("spare", (level) => level[USED] + level[OPPORTUNISTIC]),
      area("used", (level) => level[USED]),
      fits && line("maximum", (level) => Math.min(top, level[MAXIMUM])),
      line("use", (level) => level[USED]),
      line("guarantee", (level) => level[GUARANTEE])),
    h("div.levels",
      h("span", { style: { top: `${Math.min(high, 100 - LABEL_GAP)}%` } }, h("b", number(latest[MAXIMUM])), fits ? " max" : " max ↑"),
      h("span", { style: { top: `${low}%` } }, h("b", number(latest[GUARANTEE])), " guaranteed")));
}
