// The frame around the pages, and the loop that keeps the one on show up to date.
//
// A page is made from the id in its address, and gives `title`, `load(params)` and `view(data, params)`.

import { Failure, logIn } from "./api.js";
import { draw, h, printable } from "./dom.js";
import { clock, now } from "./format.js";
import { job } from "./job.js";
import { jobs } from "./jobs.js";
import { node, nodes } from "./nodes.js";
import { overview } from "./overview.js";
import { program, programs } from "./programs.js";
import { current, link } from "./route.js";
import { usage } from "./usage.js";
import { empty } from "./widgets.js";

const PERIOD = 2000;
const SLOW = 700; // for so long, the last page stays while the next loads
const SECTIONS = new Map([
  ["", ["Overview", overview]],
  ["jobs", ["Jobs", jobs, job]],
  ["programs", ["Programs", programs, program]],
  ["nodes", ["Nodes", nodes, node]],
  ["usage", ["Usage", usage]],
]);
const THEMES = ["auto", "light", "dark"];

const root = document.getElementById("app");
let shown = null; // the page in the document, with its last good data
let wanted = null; // the page that the address names
let failure = null;
let refusal = ""; // why the link did not log this browser in
let turn = 0;
let timer;

function open({ path, section, id }) {
  const [, list, one] = SECTIONS.get(section) ?? [];
  const missing = () => ({ title: "Not found", load: () => Promise.reject(new Failure(404, "There is no such page.")) });
  return { path, section, page: ((id ? one : list) ?? missing)(id) };
}

async function refresh() {
  const mine = ++turn;
  clearTimeout(timer);
  const code = location.hash.match(/^#login=([\w-]+)$/)?.[1];
  if (code) {
    history.replaceState(null, "", link(""));
    refusal = await logIn(code).then(() => "", (error) => error.message);
    return refresh();
  }
  const route = current();
  if (wanted?.path !== route.path) wanted = open(route);
  const slow = setTimeout(() => mine === turn && shown !== wanted && show(null), SLOW);
  const outcome = await wanted.page.load(route.params).then((data) => ({ data }), (error) => ({ error }));
  clearTimeout(slow);
  if (mine !== turn) return;
  if (!document.hidden) timer = setTimeout(refresh, PERIOD);
  if (!outcome.error) Object.assign(wanted, { data: outcome.data, params: route.params, time: now() });
  show(outcome.error);
}

function show(error) {
  failure = error;
  const moved = shown && shown !== wanted;
  shown = wanted;
  render();
  if (moved) {
    scrollTo(0, 0);
    document.querySelector("main").focus({ preventScroll: true });
  }
}

const isPassing = (error) => error.status === 0 || error.status === 503;

function content() {
  if (failure?.status === 401) {
    return empty("Log in with a link", [refusal, " Run this command, and open the last link that it prints."], "shoal dashboard");
  }
  if (failure && !isPassing(failure)) return empty("Nothing to show", failure.message);
  if (shown.data) return shown.page.view(shown.data, shown.params);
  return empty("Waiting for the cluster", "This page fills in by itself once there is an answer.");
}

function setTheme(theme) {
  localStorage.setItem("theme", theme);
  document.documentElement.dataset.theme = theme;
}

function frame() {
  const theme = document.documentElement.dataset.theme;
  const away = failure && isPassing(failure);
  const nextTheme = () => {
    setTheme(THEMES[(THEMES.indexOf(theme) + 1) % THEMES.length]);
    render();
  };
  const tabs = [...SECTIONS].map(([section, [label]]) =>
    h("a", { href: link(section), "aria-current": section === shown.section && "page" }, label));
  return [
    h("header.top",
      h("a.brand", { href: link("") }, h("img", { src: "icon.svg", alt: "" }), "Shoal"),
      h("nav", { "aria-label": "Pages" }, tabs),
      h("span.pulse", { class: failure && "off" }, away ? "Reconnecting" : failure ? "" : "Live"),
      h("button.quiet", { onclick: nextTheme }, `Theme: ${theme}`)),
    h("div.banner", { role: "status" },
      away && h("p", failure.message, shown.data && ` This is how things stood at ${clock(shown.time)}.`)),
    h("main", { key: shown.path, tabindex: -1, class: away && shown.data && "stale" }, content()),
  ];
}

function render() {
  const began = performance.now();
  document.title = printable(`${shown.page.title} · Shoal`);
  draw(root, frame());
  performance.clearMeasures("render");
  performance.measure("render", { start: began }); // the benchmark reads this
}

setTheme(localStorage.getItem("theme") ?? THEMES[0]);
addEventListener("hashchange", refresh);
addEventListener("refresh", refresh);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key === "/" && search && event.target !== search) {
    event.preventDefault();
    search.focus();
  }
});
refresh();
