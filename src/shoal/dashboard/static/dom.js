// Describes elements, and makes the document match with as few changes as it can, so that focus, scroll and selection
// survive a refresh. Strings only ever become text nodes or attributes: nothing here parses markup.

const SVG = "http://www.w3.org/2000/svg";
// Control characters, and those that reorder the text around them.
const UNPRINTABLE = /[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

function spelled(character) {
  const code = character.charCodeAt(0).toString(16);
  return code.length > 2 ? `\\u${code}` : `\\x${code.padStart(2, "0")}`;
}

export const printable = (text) => text.replace(UNPRINTABLE, spelled);

/** h("a.quiet", {href}, "text"). The attributes are optional. Children that are null or false are left out. */
export function h(selector, ...rest) {
  const first = rest[0];
  const props = first && typeof first === "object" && !Array.isArray(first) && !first.selector ? rest.shift() : {};
  const children = [];
  for (const child of rest.flat(Infinity)) {
    if (child?.selector) children.push(child);
    else if (child || child === 0) children.push({ selector: "#text", props: {}, text: String(child) });
  }
  return { selector, props, children };
}

function create({ selector }, parent) {
  if (selector === "#text") return document.createTextNode("");
  const tag = selector.split(".")[0];
  return tag === "svg" || parent.namespaceURI === SVG ? document.createElementNS(SVG, tag) : document.createElement(tag);
}

function assign(element, name, value, old) {
  if (name === "style") {
    for (const key in { ...old, ...value }) {
      if (value?.[key] !== old?.[key]) element.style.setProperty(key, value?.[key] ?? "");
    }
  } else if (name.startsWith("on")) element[name] = value;
  else if (value == null || value === false) element.removeAttribute(name);
  else element.setAttribute(name, value === true ? "" : printable(String(value)));
}

function update(node, old) {
  const { element, props } = node;
  if (node.selector === "#text") {
    if (node.text !== old?.text) element.data = printable(node.text);
    return;
  }
  if (!old || props.class !== old.props.class) {
    assign(element, "class", [...node.selector.split(".").slice(1), props.class].filter(Boolean).join(" ") || null);
  }
  for (const name in { ...old?.props, ...props }) {
    const special = name === "class" || name === "key" || name === "value" || name === "around";
    if (!special && props[name] !== old?.props[name]) assign(element, name, props[name], old?.props[name]);
  }
  const fill = () => reconcile(element, node.children, old?.children ?? []);
  if (props.around) props.around(element, fill);
  else fill();
  const typing = element === document.activeElement && element.localName === "input";
  if ("value" in props && !typing && element.value !== props.value) element.value = props.value;
}

/** Without a key, a child is known by its selector and its place among those with the same one. */
function identify(children) {
  const seen = new Map();
  for (const child of children) {
    const kind = child.props.key == null ? child.selector : `${child.selector} ${child.props.key}`;
    seen.set(kind, (seen.get(kind) ?? 0) + 1);
    child.id = `${seen.get(kind)} ${kind}`;
  }
}

function reconcile(parent, children, olds) {
  identify(children);
  const before = new Map(olds.map((old) => [old.id, old]));
  const kept = new Set(children.map((child) => child.id));
  for (const old of olds) if (!kept.has(old.id)) old.element.remove();
  let next = parent.firstChild;
  for (const child of children) {
    const old = before.get(child.id);
    child.element = old?.element ?? create(child, parent);
    if (child.element === next) next = next.nextSibling;
    else parent.insertBefore(child.element, next);
    update(child, old);
  }
}

const drawn = new WeakMap();

export function draw(root, ...content) {
  const focused = document.activeElement;
  const { children } = h("root", ...content);
  reconcile(root, children, drawn.get(root) ?? []);
  drawn.set(root, children);
  if (focused !== document.activeElement && focused?.isConnected) focused.focus({ preventScroll: true }); // it moved
}
