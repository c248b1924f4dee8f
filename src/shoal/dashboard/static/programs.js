// Python programs: the list, and one with its tasks, actors and output.

import { get } from "./api.js";
import { h } from "./dom.js";
import { amounts, capital, counted, date, duration, now, number, sum } from "./format.js";
import { queueColours, queueMenu } from "./jobs.js";
import { Log } from "./log.js";
import { link } from "./route.js";
import { bar, canceller, empty, facts, heading, invocation, nodeLinks, orderOf, pagedTable, panel, search, state, table, tabs } from "./widgets.js";

const CALL_STATES = ["finished", "failed", "cancelled", "running", "waiting"];

const callCount = (calls) => sum(CALL_STATES, (name) => calls[name]);
const callBar = (calls) => bar(callCount(calls), ...CALL_STATES.map((name) => [name, calls[name]]));
const runTime = (program) => (program.ended ?? now()) - program.started;

export function programs() {
  const loadColours = queueColours();
  return {
    title: "Programs",
    load: () => Promise.all([get("programs"), loadColours()]),
    view([all, colours], params) {
      const text = (params.name ?? "").toLowerCase();
      const rows = all.filter((each) =>
        (!params.state || (params.state === "ended") === Boolean(each.ended)) && (!params.queue || each.queue === params.queue) &&
        [each.name, each.user].some((word) => word.toLowerCase().includes(text)));
      const calls = ({ calls }) => callCount(calls) > 0 &&
        h("span.gauge", callBar(calls), `${number(calls.finished)} of ${number(callCount(calls))}`, calls.failed && `, ${number(calls.failed)} failed`);
      const name = (each) => [h("a", { href: link("programs", each.id) }, each.name), h("small.aside", each.detached ? "detached" : each.job && `in job ${each.job}`)];
      const columns = [
        { label: "Name", sort: "name", by: (each) => each.name, wide: true, cell: name },
        { label: "State", sort: "state", by: (each) => each.state, cell: (each) => state(each.state) },
        { label: "User", sort: "user", by: (each) => each.user, minor: true, cell: (each) => each.user },
        { label: "Queue", sort: "queue", by: (each) => each.queue, minor: true, cell: (each) => colours.label(each.queue) },
        { label: "Holds", sort: "gpus", by: (each) => each.resources.GPU ?? 0, minor: true, cell: (each) => amounts(each.resources) },
        { label: "Calls finished", sort: "calls", by: (each) => each.calls.finished ?? 0, minor: true, cell: calls },
        { label: "Started", sort: "started", by: (each) => each.started, minor: true, right: true, cell: (each) => date(each.started) },
        { label: "Time", sort: "time", by: runTime, right: true, cell: (each) => duration(runTime(each)) },
      ];
      const nothing = all.length
        ? empty("No program matches", h("a", { href: link("programs") }, "Show all programs"))
        : empty("No program has run lately", "A Python program appears here, with its tasks and actors, when it joins the cluster.", "import shoal; shoal.init()");
      return [
        heading("Programs", h("span.note", counted(rows.length, "program"))),
        h("div.filters", tabs("State", "state", params, [["", "All"], ["active", "Active"], ["ended", "Ended"]]), search("Name or user", "name", params), queueMenu(colours, params)),
        h("div.panel", rows.length ? pagedTable(columns, rows, (each) => each.id, params, orderOf(params, "started", "down")) : nothing),
      ];
    },
  };
}

/** Its tasks and actors. A job's page shows them too, and says `whose`. */
export function work(program, whose) {
  const functions = Object.entries(program.functions).sort(([a], [b]) => a.localeCompare(b));
  const count = (name) => ({ label: capital(name), right: true, minor: name === "cancelled", cell: ([, calls]) => (calls[name] ? number(calls[name]) : h("span.note", "–")) });
  const hidden = program.actor_count - program.actors.length;
  return [
    panel("Tasks and actor calls", whose,
      whose && program.why.map((reason) => h("p.note", reason)),
      functions.length
        ? table([
            { label: "Function", wide: true, cell: ([title]) => h("bdi", title) },
            { label: "Progress", minor: true, cell: ([, calls]) => h("span.gauge", callBar(calls)) },
            ...["waiting", "running", "finished", "failed", "cancelled"].map(count),
          ], functions, ([title]) => title)
        : h("p.note", program.ended ? "It made no calls." : "It has made no calls yet.")),
    program.actors.length > 0 && panel("Actors", hidden > 0 && h("span.note", `${number(hidden)} more are not shown`),
      table([
        { label: "Class", wide: true, cell: (actor) => [h("bdi", actor.title), h("small.aside", actor.name), actor.ending && h("small.prose.note", `It ${actor.ending}`)] },
        { label: "State", cell: (actor) => state(actor.state) },
        { label: "Node", cell: (actor) => actor.node && nodeLinks([actor.node]) },
        { label: "Needs", minor: true, cell: (actor) => amounts(actor.resources) },
        { label: "Restarts", minor: true, right: true, cell: (actor) => actor.restarts },
      ], program.actors, (actor) => actor.id)),
  ];
}

export function program(id) {
  const path = `programs/${encodeURIComponent(id)}`;
  const cancel = canceller(path, "program", "Its tasks and actors end, and its calls raise an error. This cannot be undone.");
  const command = invocation(path);
  const log = new Log(`${path}/log`);
  return {
    title: "Program",
    async load() {
      const program = await get(path);
      if (program.command) await log.read();
      this.title = program.name;
      return program;
    },
    view: (program) => [
      heading(h("bdi", program.name), state(program.state), program.command && !program.ended && cancel(program.name)),
      program.why.map((reason) => h("p.why", { "data-state": program.ended ? program.state : "waiting" }, reason)),
      h("div.detail",
        h("div.stack", work(program),
          panel("Output", null, program.command
            ? log.view("What its tasks and actors print appears here.", "This is the end of it. The program's own terminal has the rest.")
            : h("p.note", `Only ${program.user} and administrators can see its output and command.`))),
        h("div.stack",
          panel("Details", null, facts([
            ["User", program.user],
            ["Queue", program.queue],
            ["Kind", program.detached && "A detached actor or placement group"],
            ["In job", program.job && h("a", { href: link("jobs", program.job) }, program.job)],
            ["Holds", !program.ended && (amounts(program.resources) || "Nothing")],
            ["Nodes", nodeLinks(program.nodes)],
            ["Started", date(program.started)],
            [program.ended ? "Ran for" : "Running for", duration(runTime(program))],
            ["ID", program.id],
          ])),
          command(program))),
    ],
  };
}
