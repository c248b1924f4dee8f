// Hours held, by user and by queue.

import { get } from "./api.js";
import { h } from "./dom.js";
import { duration, number } from "./format.js";
import { queueColours } from "./jobs.js";
import { link } from "./route.js";
import { bar, empty, heading, orderOf, panel, sorted, table, tabs } from "./widgets.js";

const PERIODS = [["30", "30 days"], ["7", "7 days"], ["1", "24 hours"], ["365", "A year"]];

export function usage() {
  const loadColours = queueColours();
  return {
    title: "Usage",
    load(params) {
      const since = 86400 * (params.days ?? PERIODS[0][0]);
      return Promise.all([get("usage", { by: "queue", since }), get("usage", { by: "user", since }), loadColours()]);
    },
    view([queues, users, colours], params) {
      const unit = queues.some((row) => row.gpu_hours) ? "gpu" : "cpu";
      const order = orderOf(params, `${unit}_hours`, "down");
      const column = (label, field, words = number, minor = true) =>
        ({ label, sort: field, by: (row) => row[field], right: true, minor, cell: (row) => words(row[field]) });
      const section = (title, by, rows, name) => {
        const most = Math.max(...rows.map((row) => row[`${unit}_hours`]));
        const share = (row) => bar(most, [by === "queue" ? colours.look(row.name).colour : "", row[`${unit}_hours`]]);
        const columns = [
          { label: title, sort: "name", by: (row) => row.name, cell: (row) => h("a.subject", { href: link("jobs", null, { [by]: row.name, state: "all" }) }, name(row.name)) },
          { label: "Share", wide: true, minor: true, cell: share },
          column("GPU hours", "gpu_hours", number, false),
          column("CPU hours", "cpu_hours", number, false),
          column(`${unit.toUpperCase()} hours lost`, `lost_${unit}_hours`),
          column("Job attempts", "attempts"),
          column("Mean wait", "mean_wait", duration),
          column("Longest wait", "max_wait", duration),
        ];
        return panel(`By ${by}`, null, table(columns, sorted(rows, columns, order), (row) => row.name, order));
      };
      return [
        heading("Usage"),
        h("div.filters", tabs("Period", "days", params, PERIODS)),
        users.length
          ? h("div.stack", section("Queue", "queue", queues, colours.label), section("User", "user", users, (name) => name),
              h("p.note", "Hours count while they are held, busy or not. They are lost if they ended in a preemption or with their node."))
          : h("div.panel", empty("Nothing ran in this period", "The hours that jobs, tasks and actors hold are added up here.")),
      ];
    },
  };
}
