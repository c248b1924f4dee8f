// The list of nodes, and one with its devices and how they are linked.

import { get } from "./api.js";
import { activity, holderLink, holderName, holding, legend, palette } from "./cards.js";
import { h } from "./dom.js";
import { counted, number, size } from "./format.js";
import { link } from "./route.js";
import { bar, empty, facts, heading, orderOf, pagedTable, panel, search, state, table, tabs } from "./widgets.js";

const models = (node) => [...new Set(node.cards.map((card) => card.model))].filter(Boolean).join(", ");
const labels = (node) => Object.entries(node.labels).map(([name, value]) => `${name}=${value}`).join(", ");
const fullness = (resource) => (node) => (node.used[resource] ?? 0) / (node.resources[resource] || 1);

function gauge(node, resource) {
  const [used, has] = [node.used[resource] ?? 0, node.resources[resource] ?? 0];
  const words = resource === "memory" ? size : number;
  return h("span.gauge", bar(has, ["", used]), `${words(used)} of ${words(has)}`);
}

export const noNodes = () =>
  empty("No node has joined yet", "Make a token here, and run the command that it prints on each machine.", "shoal token create");

export const nodes = () => ({
  title: "Nodes",
  load: () => get("status"),
  view(status, params) {
    const colours = palette(status);
    const text = (params.name ?? "").toLowerCase();
    const rows = status.nodes.filter((node) => (!params.state || node.state === params.state) &&
      [node.name, node.rack, node.partition, models(node), labels(node)].some((word) => word.toLowerCase().includes(text)));
    const optional = (label, by) => status.nodes.some(by) && { label, sort: label.toLowerCase(), by, minor: true, cell: by };
    const columns = [
      { label: "Name", sort: "name", by: (node) => node.name, wide: true, cell: (node) => h("a", { href: link("nodes", node.name) }, node.name) },
      { label: "State", sort: "state", by: (node) => node.state, cell: (node) => state(node.state) },
      status.nodes.some((node) => node.cards.length) && {
        label: "GPUs", sort: "gpus", by: (node) => node.gpus.held,
        cell: (node) => colours.tiles(node, node.cards, { class: node.state, role: "img", "aria-label": `${number(node.gpus.held)} of ${node.cards.length} held` }),
      },
      optional("Model", models),
      { label: "CPUs", sort: "cpus", by: fullness("CPU"), minor: true, cell: (node) => gauge(node, "CPU") },
      { label: "Memory", sort: "memory", by: fullness("memory"), minor: true, cell: (node) => gauge(node, "memory") },
      optional("Rack", (node) => node.rack),
      optional("Partition", (node) => node.partition),
    ].filter(Boolean);
    const nothing = status.nodes.length
      ? empty("No node matches", h("a", { href: link("nodes") }, "Show all nodes"))
      : noNodes();
    return [
      heading("Nodes", h("span.note", counted(rows.length, "node"))),
      h("div.filters", tabs("State", "state", params, [["", "All"], ["up", "Up"], ["draining", "Draining"], ["drained", "Drained"], ["away", "Away"]]),
        search("Name, rack or model", "name", params)),
      h("div.panel", rows.length ? pagedTable(columns, rows, (node) => node.name, params, orderOf(params, "name", "up")) : nothing),
    ];
  },
});

const STATES = {
  draining: "It finishes what it has, and takes nothing new.",
  drained: "It has no work, and takes none until it is resumed.",
  away: "Its agent is not connected. Its jobs may still be running.",
};

export const node = (name) => ({
  title: name,
  async load() {
    const [found, queues] = await Promise.all([get("node", { name }), get("queues")]);
    return { ...found, colours: palette(queues) };
  },
  view({ node, devices, colours }) {
    const { CPU, GPU, memory, ...custom } = node.resources;
    return [
      heading(h("bdi", node.name), state(node.state)),
      STATES[node.state] && h("p.why", { "data-state": "waiting" }, STATES[node.state]),
      h("div.detail",
        h("div.stack",
          panel("Devices", node.cards.length > 0 && legend(), sockets(node, devices.spec, colours)),
          node.cards.length > 0 && panel("GPUs", null, cards(node, colours)),
          node.cards.length > 1 && panel("Links between GPUs", null, links(devices.spec.gpus))),
        panel("Details", null, facts([
          ["CPUs", gauge(node, "CPU")],
          ["Memory", gauge(node, "memory")],
          ...Object.keys(custom).map((resource) => [resource, gauge(node, resource)]),
          ["Leases", number(node.leases)],
          ["Rack", node.rack],
          ["Partition", node.partition],
          ["Labels", labels(node)],
          ["Serves", node.accounts ? node.accounts.join(", ") || "Nobody" : "Every account"],
          ["Device name", h("code", `/job:worker/task:${devices.task}`)],
        ]))),
    ];
  },
});

/** Each NUMA node, with the GPUs that are nearest to it. */
function sockets(node, spec, colours) {
  const only = spec.numa_nodes.length === 1 ? spec.numa_nodes[0] : null;
  const homeOf = (card) => only ?? spec.numa_nodes.find((numa) => numa.id === spec.gpus[card.index]?.numa) ?? null;
  const homes = Map.groupBy(node.cards, homeOf);
  const box = (title, about, cards = []) => h("div.socket",
    h("h3", title), h("p.note", about.filter(Boolean).join(" · ")),
    h("div.sockets-cards", cards.map((card) => h("div", colours.tiles(node, [card], { large: true }), h("small", `GPU:${card.index}`)))));
  return h("div.sockets.large", { class: node.state },
    spec.numa_nodes.map((numa, place) =>
      box(`CPU:${place}`, [`NUMA node ${numa.id}`, numa.cpus && counted(numa.cpus.length, "core"), numa.memory && size(numa.memory), numa.model], homes.get(numa))),
    homes.has(null) && box("Elsewhere", ["Their NUMA node is not known"], homes.get(null)));
}

function cards(node, colours) {
  const holder = (each) => h("div.prose",
    h("a", { href: holderLink(each) }, holderName(each)), " ", h("small.note", `${each.user} in ${each.queue}, ${holding(each)}`));
  const users = (card) => [
    card.holders.map(holder), card.outside && h("div.prose", `It is ${card.outside}`), !card.holders.length && !card.outside && h("span.note", "Free"),
  ];
  const idle = (card) => card.holders.length > 0 && colours.isIdle(card) && "Idle: ";
  return table([
    { label: "Device", cell: (card) => `GPU:${card.index}` },
    { label: "Held by", wide: true, cell: users },
    { label: "Activity", minor: true, cell: (card) => [idle(card), activity(card) || h("span.note", "Not measured")] },
    { label: "Model", minor: true, cell: (card) => [card.model, card.memory > 0 && h("small.aside", size(card.memory))] },
  ], node.cards, (card) => card.index);
}

function links(gpus) {
  const strongest = Math.max(0, ...gpus.flatMap((gpu) => (gpu.links ?? []).map(([, , strength]) => strength)));
  if (!strongest) return h("p.note", "No links were found or declared.");
  const cell = (gpu, peer) => {
    const [, kind, strength] = gpu.links?.find(([other]) => other === peer) ?? [];
    return kind ? h("td", { style: { "--strength": strength / strongest } }, kind, h("small", ` ${strength}`)) : h("td.note", gpu === gpus[peer] ? "" : "–");
  };
  return [
    h("div.scroller", { tabindex: 0, role: "region", "aria-label": "Links between GPUs" }, h("table.matrix",
      h("thead", h("tr", h("td"), gpus.map((_, place) => h("th", { scope: "col" }, `GPU:${place}`)))),
      h("tbody", gpus.map((gpu, place) => h("tr", h("th", { scope: "row" }, `GPU:${place}`), gpus.map((_, peer) => cell(gpu, peer))))))),
    h("p.note", "A higher number is a better path."),
  ];
}
