// Building elements, and putting them on the screen. Strings only ever become text nodes and attribute values.
//
// Two attributes are special. An element with a `key` is only ever updated from one with the same key, so a row or
// a button never turns into another. `once` is a function that makes an element's children, and is called only
// when its key first appears.

const SVG = "http://www.w3.org/2000/svg";
const HANDLERS = ["onclick", "onsubmit", "onchange", "ontoggle"];

/** @type {WeakMap<Element, () => Child>} */
const unbuilt = new WeakMap();

/** @param {unknown} value */
const isShown = (value) => value !== null && value !== undefined && value !== false;

/**
 * @param {Child} child
 * @returns {(Node | string)[]}
 */
function flatten(child) {
  if (Array.isArray(child)) return child.flatMap(flatten);
  if (child instanceof Node) return [child];
  return isShown(child) && child !== "" ? [String(child)] : [];
}

/**
 * @template {Element} T
 * @param {T} element
 * @param {string[]} classes
 * @param {(Attributes | Child)[]} parts
 */
function fill(element, classes, parts) {
  const hasAttributes = Boolean(parts[0]) && parts[0]?.constructor === Object;
  const { key, once, ...attributes } = /** @type {Attributes} */ (hasAttributes ? parts.shift() : {});
  if (classes.length) element.setAttribute("class", classes.join(" "));
  // A link must keep its target too.
  const identity = key ?? attributes.href;
  if (isShown(identity)) element.setAttribute("data-key", String(identity));
  if (once) {
    element.setAttribute("data-once", "");
    unbuilt.set(element, /** @type {() => Child} */ (once));
  }
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") Reflect.set(element, name, value);
    else if (isShown(value)) element.setAttribute(name, String(value));
  }
  for (const child of flatten(/** @type {Child} */ (parts))) element.append(child);
  return element;
}

/**
 * `html("a.quiet", { href }, "text")`. The attributes are optional.
 * @param {string} selector
 * @param {(Attributes | Child)[]} parts
 */
export function html(selector, ...parts) {
  const [tag, ...classes] = selector.split(".");
  return fill(document.createElement(tag), classes, parts);
}

/**
 * @param {string} selector
 * @param {(Attributes | Child)[]} parts
 */
export function svg(selector, ...parts) {
  const [tag, ...classes] = selector.split(".");
  return fill(document.createElementNS(SVG, tag), classes, parts);
}

/** @param {string} id One that `index.html` has. */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/**
 * Changes only what differs, so that focus, selection, scrolling and typing survive.
 * @param {Element} target
 * @param {Child[]} children
 */
export function show(target, ...children) {
  const restoreFocus = target.contains(document.activeElement) && rememberFocus();
  patchChildren(target, html("div", children));
  buildNew(target);
  if (restoreFocus) restoreFocus();
}

/** Returns a function that gives the focus back: to the same element, or else to what is left around it. */
export function rememberFocus() {
  /** @type {HTMLElement[]} */
  const outwards = [];
  for (let element = document.activeElement; element; element = element.parentElement) {
    if (element instanceof HTMLElement) outwards.push(element);
  }
  return () => {
    const survivor = outwards.find((element) => element.isConnected);
    if (!survivor || survivor === document.activeElement) return;
    if (survivor.tabIndex < 0) survivor.tabIndex = -1;
    survivor.focus({ preventScroll: true });
  };
}

/** @param {Element} target */
function buildNew(target) {
  for (const element of target.querySelectorAll("[data-once]")) {
    const build = unbuilt.get(element);
    unbuilt.delete(element);
    if (build) show(element, build());
  }
}

/** @param {Node} node */
function identityOf(node) {
  return node instanceof Element ? `${node.nodeName} ${node.getAttribute("data-key") ?? ""}` : node.nodeName;
}

/**
 * @param {Element} target
 * @param {Element} source
 */
function patchChildren(target, source) {
  // Nodes with no key pair up in order, among those of the same tag.
  const present = Map.groupBy([...target.childNodes], identityOf);
  const wanted = [...source.childNodes].map((node) => {
    const match = present.get(identityOf(node))?.shift();
    if (match instanceof Element && node instanceof Element) patchElement(match, node);
    else if (match && match.nodeValue !== node.nodeValue) match.nodeValue = node.nodeValue;
    return match ?? node;
  });
  for (const unwanted of [...present.values()].flat()) unwanted.remove();
  let next = target.firstChild;
  for (const node of wanted) {
    if (node === next) next = node.nextSibling;
    else target.insertBefore(node, next);
  }
}

/**
 * @param {Element} target
 * @param {Element} source
 */
function patchElement(target, source) {
  // What is typed or chosen stands, until the page itself has a new value.
  if (target.getAttribute("value") !== source.getAttribute("value")) {
    Reflect.set(target, "value", source.getAttribute("value") ?? "");
  }
  if (target.hasAttribute("selected") !== source.hasAttribute("selected")) {
    Reflect.set(target, "selected", source.hasAttribute("selected"));
  }
  // The reader opens and closes `details`, and `rememberFocus` adds `tabindex`.
  for (const name of target.getAttributeNames()) {
    if (!source.hasAttribute(name) && name !== "open" && name !== "tabindex") target.removeAttribute(name);
  }
  for (const { name, value } of source.attributes) {
    if (target.getAttribute(name) !== value && name !== "open") target.setAttribute(name, value);
  }
  for (const name of HANDLERS) Reflect.set(target, name, Reflect.get(source, name));
  if (!source.hasAttribute("data-once")) patchChildren(target, source);
}
