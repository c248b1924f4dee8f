// Describes elements, and makes the document match with as few changes as it can, so that focus, scroll and selection
// survive a refresh. Strings only ever become text nodes or attributes: nothing here parses markup.

const SVG = "http://www.w3.org/2000/svg";
const NONE = Object.freeze({});
const SPECIAL = new Set(["class", "key", "value", "around"]);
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
  const props = first && typeof first === "object" && !Array.isArray(first) && !first.selector ? rest.shift() : NONE;
  return { selector, props, children: gather(rest, []), text: null, element: null };
}

function gather(items, children) {
  for (const item of items) {
    if (Array.isArray(item)) gather(item, children);
    else if (item?.selector) children.push(item);
    else if (item || item === 0) children.push({ selector: "#text", props: NONE, children: null, text: String(item), element: null });
  }
  return children;
}

const selectors = new Map();

/** Its tag, and its classes. */
function parts(selector) {
  if (!selectors.has(selector)) {
    const [tag, ...classes] = selector.split(".");
    selectors.set(selector, [tag, classes.join(" ")]);
  }
  return selectors.get(selector);
}

function create({ selector }, parent) {
  if (selector === "#text") return document.createTextNode("");
  const tag = parts(selector)[0];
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
  const before = old?.props ?? NONE;
  if (!old || props.class !== before.class) {
    const classes = `${parts(node.selector)[1]} ${props.class || ""}`.trim();
    if (classes || old) element.setAttribute("class", classes);
  }
  for (const name in before) if (!(name in props || SPECIAL.has(name))) assign(element, name, null, before[name]);
  for (const name in props) if (props[name] !== before[name] && !SPECIAL.has(name)) assign(element, name, props[name], before[name]);
  const fill = () => reconcile(element, node.children, old?.children ?? []);
  if (props.around) props.around(element, fill);
  else fill();
  if ("value" in props && !isTypedIn(element) && element.value !== props.value) element.value = props.value;
}

const isTypedIn = (element) => element === document.activeElement && element.localName === "input";

/** Without a key, a child is known by its selector and its place among those with the same one. */
function identify(children) {
  const seen = new Map();
  return children.map((child) => {
    const kind = child.props.key == null ? child.selector : `${child.selector} ${child.props.key}`;
    seen.set(kind, (seen.get(kind) ?? 0) + 1);
    return `${seen.get(kind)} ${kind}`;
  });
}

/** For each child, the old one that it replaces. The others are removed. */
function match(children, olds) {
  // Nearly all of a page is either new or in its old order, and an overview can have thousands of tiles.
  if (olds.every((old, place) => old.selector === children[place]?.selector && old.props.key === children[place].props.key)) return olds;
  const unmatched = new Map(identify(olds).map((id, place) => [id, olds[place]]));
  const matches = identify(children).map((id) => {
    const old = unmatched.get(id);
    unmatched.delete(id);
    return old;
  });
  for (const old of unmatched.values()) old.element.remove();
  return matches;
}

function reconcile(parent, children, olds) {
  const matches = match(children, olds);
  let next = olds.length ? parent.firstChild : null;
  for (let place = 0; place < children.length; place++) {
    const child = children[place], old = matches[place];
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
