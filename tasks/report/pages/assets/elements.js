// What every page's script builds on. Text only ever enters the page as a text node, never as markup.

// A child that is null is left out.
function fillElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.filter((child) => child !== null));
  return element;
}

function html(tag, attributes = {}, ...children) {
  return fillElement(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  return fillElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function subheading(text) {
  return html("p", { class: "rl-heading" }, text);
}

function note(...content) {
  return html("p", { class: "rl-note" }, ...content);
}

function button(className, onClick, ...content) {
  const element = html("button", { type: "button", class: className }, ...content);
  element.addEventListener("click", onClick);
  return element;
}

function bandStyle(band) {
  return `background:${band.background};color:${band.foreground}`;
}

// The style of a token with this cross-entropy. In the data, null stands for infinity.
function shade(nats) {
  const band = BANDS.find(({ limit }) => (nats ?? Infinity) <= limit);
  return bandStyle(band ?? BANDS.at(-1));
}

// "game" and " game" are different tokens, so one that stands alone shows the spaces at its ends.
function withVisibleSpaces(word) {
  return word.replace(/^\s+|\s+$/g, (spaces) => "␣".repeat(spaces.length));
}

// With Alt, Ctrl or Meta, a key is the browser's.
function plainKey(event) {
  return event.altKey || event.ctrlKey || event.metaKey ? null : event.key;
}

// In a notebook each output runs the script again, and takes only the views that are still bare.
function mountEach(selector, mount) {
  for (const root of document.querySelectorAll(`${selector}:not([data-mounted])`)) {
    root.dataset.mounted = "";
    mount(root);
  }
}
