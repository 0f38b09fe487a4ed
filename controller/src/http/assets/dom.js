// Building elements. Strings only ever become text nodes and attribute values, never markup.

const SVG = "http://www.w3.org/2000/svg";

const isShown = (value) => value !== null && value !== undefined && value !== false;

function fill(element, classes, children) {
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  if (classes.length) element.setAttribute("class", classes.join(" "));
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element[name] = value;
    else if (isShown(value)) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => isShown(child) && child !== ""));
  return element;
}

/** `html("a.quiet", {href}, "text")`. The attributes are optional, and children may be nested arrays. */
export function html(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  return fill(document.createElement(tag), classes, children);
}

export function svg(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  return fill(document.createElementNS(SVG, tag), classes, children);
}

/** Changes only what differs, so that focus, selection, scrolling and typing survive a refresh. */
export function show(target, ...children) {
  patchChildren(target, html("div", children));
}

function patchChildren(target, source) {
  const wanted = [...source.childNodes];
  wanted.forEach((node, index) => {
    const present = target.childNodes[index];
    if (!present) target.append(node);
    else if (present.nodeName !== node.nodeName || present.id !== node.id) present.replaceWith(node);
    else if (node instanceof Element) patchElement(present, node);
    else if (present.data !== node.data) present.data = node.data;
  });
  while (target.childNodes.length > wanted.length) target.lastChild.remove();
}

function patchElement(target, source) {
  for (const name of target.getAttributeNames()) {
    if (!source.hasAttribute(name)) target.removeAttribute(name);
  }
  for (const { name, value } of source.attributes) {
    if (target.getAttribute(name) !== value) target.setAttribute(name, value);
  }
  target.onclick = source.onclick;
  target.onsubmit = source.onsubmit;
  patchChildren(target, source);
}
